"""The format of each matrix of a checkpoint, from the names and shapes of its tensors."""

import re
from pathlib import Path

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.models.config import ModelConfig
from candelabra.models.weights.generated import Generated, Scheme, declared_scheme
from candelabra.models.weights.source import Files
from candelabra.ops.weight import BITS, Kind

INTEGERS: dict[int, Kind] = {4: "int4", 8: "int8"}


class Headers(Generated):
    """Shapes on `meta` as they are in the files, where a config's lists of exceptions may mislead.

    The readers would be as right, but they compute with scales, which on `meta` takes seconds to set up.
    """

    def __init__(self, config: ModelConfig, files: Files) -> None:
        super().__init__(config, scheme=self._stored)
        self._files, self._checkpoint = files, files.checkpoint

    def has(self, module: str) -> bool:
        outside_layers = re.search(r"embed_tokens|lm_head|visual\.|^mtp\.(fc|norm)$", module)
        return self._files.has(module) if outside_layers else super().has(module)

    def _stored(self, module: str) -> Scheme:
        declared = declared_scheme(self._config.quantization, module)
        if not self._files.has(module):  # perhaps its experts are stacked
            module = module.replace("experts.0.gate_", "experts.gate_up_").replace("experts.0.", "experts.")

        def find(*endings: str) -> str:
            return next((module + end for end in endings if module + end in self._checkpoint), "")

        name = find(".qweight", ".weight_packed", ".weight", "")
        if not name or len(self._shape(name)) < 2:  # the load will say what is wrong
            return declared
        codes = self._checkpoint.entry(name)
        scales = find(".scales", ".weight_scale_inv", "_scale_inv", ".weight_scale", "_scale")
        if not scales:
            return Scheme(
                dtype=torch.float32 if codes.dtype == "F32" and self._is_wide(name) else torch.bfloat16
            )
        down, across = self._shape(scales)[-2:] if len(self._shape(scales)) > 1 else (1, 1)
        width = codes.shape[-1]
        if zeros := find(".qzeros"):  # the scales are [groups, N]
            bits, is_awq = 8 if 4 * sum(self._shape(zeros)[-1:]) >= across else 4, width != across
            columns = codes.shape[-2] * (1 if is_awq else 32 // bits)
            return _scheme(INTEGERS[bits], columns, down, declared.group, is_awq or declared.zeros)
        if codes.dtype == "U8":
            return _scheme("fp4", 2 * width, across, declared.group)
        if codes.dtype == "F8_E4M3":
            return _scheme("fp8", width, across, declared.group or 128)
        columns, bits = width, 8
        if codes.dtype == "I32":  # only the matrix's true shape says how many fields a word has
            stated = find(".weight_shape")
            columns = int(self._read(stated)[-1]) if stated else width * 32 // BITS.get(declared.kind, 4)
            bits = 8 if columns <= 4 * width else 4
        return _scheme(INTEGERS[bits], columns, across, declared.group, bool(find(".weight_zero_point")))

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._checkpoint.entry(name).shape

    def _read(self, name: str) -> Tensor:
        return self._checkpoint.tensor(name, *self._shape(name)).flatten()

    def _is_wide(self, name: str) -> bool:
        """Quantizers on a CPU save bf16 values as fp32, and the CPU kernels narrow them again."""
        sample = self._read(name)[:64]
        return not torch.equal(sample.bfloat16().float(), sample)


def read_shapes(folder: Path, config: ModelConfig) -> Generated:
    """From the headers, or where the folder holds no weights, from what its config declares."""
    return Headers(config, Files(folder, config)) if any(folder.glob("*.safetensors")) else Generated(config)


def _scheme(kind: Kind, columns: int, groups: int, declared: int, zeros: bool = False) -> Scheme:
    """Only the declared size of a group can say that the last one is short."""
    fits = declared > 0 and ceil_div(columns, declared) == groups
    return Scheme(kind, declared if fits else ceil_div(columns, max(groups, 1)), zeros)
