"""The format of each matrix of a checkpoint, from the names and shapes of its tensors."""

import re

import torch

from candelabra.models.config import ModelConfig
from candelabra.models.generated import Generated, Scheme, declared_scheme
from candelabra.models.source import Files


class Headers(Generated):
    """Shapes on `meta` as they are in the files, where a config's lists of exceptions may mislead.

    The readers would be as right, but they compute with scales, which on `meta` takes seconds to set up.
    """

    def __init__(self, config: ModelConfig, files: Files) -> None:
        super().__init__(config, scheme=self._stored)
        self._files, self._checkpoint = files, files.checkpoint

    def has(self, module: str) -> bool:
        return self._files.has(module) if re.search("embed_tokens|lm_head", module) else super().has(module)

    def _stored(self, module: str) -> Scheme:
        declared = declared_scheme(self._config.quantization, module)
        if not self._files.has(module):  # perhaps its experts are stacked
            module = module.replace("experts.0.gate_", "experts.gate_up_").replace("experts.0.", "experts.")

        def find(*endings: str) -> str:
            return next((module + end for end in endings if module + end in self._checkpoint), "")

        name = find(".qweight", ".weight_packed", ".weight", "")
        if not name or len(self._checkpoint.entry(name).shape) < 2:  # the load will say what is wrong
            return declared
        codes = self._checkpoint.entry(name)
        scales = find(".scales", ".weight_scale_inv", "_scale_inv", ".weight_scale", "_scale")
        if not scales:
            return Scheme(
                dtype=torch.float32 if codes.dtype == "F32" and self._is_wide(name) else torch.bfloat16
            )
        *_, down, across = 1, 1, 1, *(max(1, n) for n in self._checkpoint.entry(scales).shape)
        if zeros := find(".qzeros"):  # the scales are [groups, N]
            bits = 8 if 4 * sum(self._checkpoint.entry(zeros).shape[-1:]) >= across else 4
            columns = codes.shape[-2] * (32 // bits if codes.shape[-1] == across else 1)  # GPTQ, or AWQ
            return Scheme("int8" if bits == 8 else "int4", -(-columns // down), declared.zeros)
        if codes.dtype == "U8":
            return Scheme("fp4", 2 * codes.shape[-1] // across)
        if codes.dtype == "F8_E4M3" and declared.kind != "fp8":
            return Scheme("fp8", -(-codes.shape[-1] // across))
        return declared

    def _is_wide(self, name: str) -> bool:
        """Quantizers on a CPU save bf16 values as fp32, and the CPU kernels narrow them again."""
        sample = self._checkpoint.tensor(name, *self._checkpoint.entry(name).shape).flatten()[:64]
        return not torch.equal(sample.bfloat16().float(), sample)
