"""Cards before sm_80 compute in fp16, whose range is far smaller than that of a bf16 checkpoint."""

import torch
from torch import Tensor

from candelabra.errors import CandelabraError


def check_range(values: Tensor, dtype: torch.dtype, name: str) -> None:
    """A cast to fp16 would turn a large weight into infinity. A checkpoint's weights are on the host."""
    if dtype != torch.float16 or values.dtype == dtype or values.device.type != "cpu" or not values.numel():
        return
    if (largest := max(values.amax().item(), -values.amin().item())) > torch.finfo(dtype).max:
        raise CandelabraError(
            f"{name} has a weight of size {largest:.3g}, but this GPU computes in fp16, which ends at "
            "65,504. Use --dtype bfloat16 on a card from sm_80 on, or else --cpu"
        )
