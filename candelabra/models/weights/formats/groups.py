"""Act-order: a tensor that names the group of each input."""

import torch
from torch import Tensor

from candelabra.errors import CandelabraError
from candelabra.models.weights.formats.module import Module


def act_order(module: Module, suffix: str, size: int) -> Tensor | None:  # [K] int32
    """None if the groups are runs of `size` inputs, as they are without that tensor."""
    if not module.has(suffix):
        return None
    groups = module.tensor(suffix, module.columns, dtypes=[torch.int32, torch.int64]).int()
    in_order = torch.arange(module.columns, dtype=torch.int32) // size
    if groups.is_meta or torch.equal(groups, in_order.expand_as(groups)):
        return None
    if groups.min() < 0 or groups.max() > in_order[-1]:
        raise CandelabraError(f"{module.name}.{suffix} names groups outside 0..{int(in_order[-1])}")
    return groups
