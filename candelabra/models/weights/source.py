"""Where a model's weights come from."""

from dataclasses import replace
from pathlib import Path
from typing import Protocol

from torch import Tensor

from candelabra.errors import CandelabraError
from candelabra.models.config import ModelConfig
from candelabra.models.weights import formats
from candelabra.models.weights.checkpoint import Checkpoint
from candelabra.models.weights.formats.module import FLOATS, Module
from candelabra.models.weights.stored import Stored

HEAD = "lm_head.weight"
EMBEDDINGS = "model.embed_tokens.weight", "model.language_model.embed_tokens.weight"
# Activations are not quantized as the checkpoint suggests, and only an fp8 cache needs its scales.
OPTIONAL = (
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v") for what in ("scale", "zero_point")),
    *(".input_global_scale", ".kv_scale", ".prob_scale", ".weight_shape", "rotary_emb.inv_freq"),
)


class Source(Protocol):
    def has(self, module: str) -> bool: ...

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A small tensor, in fp32. With no shape, the largest value in it."""

    def matrix(self, module: str, *shape: int, bias: bool = False) -> Stored:
        """A matrix [N, K] or a stack of them. `bias` says whether the config gives it one.

        A `*` in the name stacks the experts that are saved one by one, and fails if they differ in format.
        """

    def read_ahead(self, module: str, rank: int, ranks: int) -> None:
        """The tensors under this name are wanted soon. Each rank starts to fetch a part of them for all."""

    def release(self) -> None:
        """What was read so far has been copied."""

    def finish(self) -> None:
        """The model is loaded. Fails if a tensor was left over."""


def check_format(config: ModelConfig) -> None:
    formats.check(config.quantization)


class Files:
    """The weights of a checkpoint folder. If `dry`, its matrices are on `meta` and none is read."""

    def __init__(self, folder: Path, config: ModelConfig, dry: bool = False) -> None:
        check_format(config)
        self._quantization, self._dry = config.quantization, dry
        self.checkpoint = Checkpoint(folder)
        self.checkpoint.skip(*config.family.unused, suffixes=OPTIONAL)
        self._has_head = not config.tied or self._holds_own_head()
        if not self._has_head and HEAD in self.checkpoint:
            self.checkpoint.use(HEAD)

    def _holds_own_head(self) -> bool:
        """Some exports save a tied embedding twice. Many fine-tunes train the head and still say `tied`."""
        checkpoint = self.checkpoint
        if any(f"lm_head.{end}" in checkpoint for end in ("qweight", "weight_scale", "weight_scale_inv")):
            return True
        embeddings = [name for name in EMBEDDINGS if name in checkpoint]
        return HEAD in checkpoint and not any(checkpoint.are_equal(HEAD, name) for name in embeddings)

    def has(self, module: str) -> bool:
        if module.startswith("lm_head"):
            return self._has_head
        return module in self.checkpoint or any(f"{module}.{end}" in self.checkpoint for end in formats.CODES)

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self.checkpoint.tensor(name, *shape or self.checkpoint.entry(name).shape)
        if tensor.dtype not in FLOATS:
            raise CandelabraError(f"{name} holds {tensor.dtype}, where floats belong")
        values = tensor.float().clone()
        return values if shape else values.max()

    def matrix(self, module: str, *shape: int, bias: bool = False) -> Stored:
        tensors = Module(self.checkpoint, module, shape, self._dry)
        stored = formats.read(tensors, self._quantization)
        stored = replace(stored, weight=replace(stored.weight, name=module))
        if not bias and not tensors.has("bias"):
            return stored
        values = tensors.tensor("bias", tensors.rows).float()
        if bias:
            return replace(stored, weight=stored.weight.replace(bias=values))
        if not self._dry and values.any():  # AutoGPTQ gave every matrix a bias of zeros
            raise CandelabraError(
                f"the checkpoint holds the tensor {tensors.name}.bias, which its config.json has no place for"
            )
        return stored

    def read_ahead(self, module: str, rank: int, ranks: int) -> None:
        if not self._dry:
            self.checkpoint.read_ahead(f"{module}.", rank, ranks)

    def release(self) -> None:
        self.checkpoint.release()

    def finish(self) -> None:
        self.checkpoint.finish()
