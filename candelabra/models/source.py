"""Where a model's weights come from."""

from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from candelabra.errors import CandelabraError
from candelabra.models.checkpoint import Checkpoint
from candelabra.models.config import ModelConfig
from candelabra.models.formats import gptq
from candelabra.models.stored import Stored
from candelabra.ops.weight import Weight

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Source(Protocol):
    def has(self, module: str) -> bool: ...

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A small tensor, in fp32."""

    def matrix(self, module: str, *shape: int, bias: bool = False) -> Stored:
        """A matrix [N, K] or a stack of them. It brings its bias if it has one, and must if `bias`."""

    def release(self) -> None:
        """What was returned so far has been copied."""


def check_format(config: ModelConfig) -> None:
    method = config.quantization.get("quant_method")
    if config.quantization and method != "gptq":
        raise CandelabraError(f"the quantization format `{method}` is not supported, only gptq")
    gptq.check(config.quantization)


class Files:
    """The weights of a checkpoint folder."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        check_format(config)
        self._quantization = config.quantization
        self.checkpoint = Checkpoint(folder)
        self.checkpoint.skip(*config.family.unused)
        if config.tied:
            self.checkpoint.skip("lm_head.weight")  # some exports save the embedding twice

    def has(self, module: str) -> bool:
        return any(module + suffix in self.checkpoint for suffix in ("", ".weight", ".qweight"))

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._floats(name, shape).float()

    def matrix(self, module: str, *shape: int, bias: bool = False) -> Stored:
        if f"{module}.qweight" in self.checkpoint:
            stored = gptq.read(self.checkpoint, self._quantization, module, shape)
        else:
            name = module if module in self.checkpoint else f"{module}.weight"
            stored = Stored(Weight("plain", self._floats(name, shape)))
        if bias or f"{module}.bias" in self.checkpoint:
            values = self.tensor(f"{module}.bias", *shape[:-1])
            if values.any():  # AutoGPTQ gave every matrix a bias of zeros
                return Stored(stored.weight.replace(bias=values), stored.group, stored.groups)
        return stored

    def release(self) -> None:
        self.checkpoint.release()

    def _floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.checkpoint.tensor(name, *shape)
        if tensor.dtype not in FLOATS:
            raise CandelabraError(f"{name} holds {tensor.dtype}, a weight format that is not supported")
        return tensor
