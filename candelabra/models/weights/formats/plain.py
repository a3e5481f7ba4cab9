"""Weights that are not quantized: one tensor of bf16, fp16 or fp32."""

from functools import partial

import torch

from candelabra.models.weights.formats.base import PLAIN, Scheme, TensorLayout
from candelabra.models.weights.formats.matrix_tensors import MatrixTensors
from candelabra.models.weights.stored import Stored
from candelabra.models.weights.tensors import FLOATS
from candelabra.ops.weight import Weight
from candelabra.pretrained.resolved import Json


class Plain(TensorLayout):
    codes = ("weight",)

    def matches(self, tensors: MatrixTensors) -> bool:
        return tensors.holds("weight", *FLOATS)

    def scheme(self, tensors: MatrixTensors, declared: Scheme) -> Scheme:
        if tensors.dtype("weight") != torch.float32:
            return PLAIN
        # Quantizers on a CPU save bf16 values as fp32, and the CPU kernels narrow them again.
        sample = tensors.open("weight", None, None).flatten()[:64]
        return PLAIN if torch.equal(sample.bfloat16().float(), sample) else Scheme(dtype=torch.float32)

    def read(self, tensors: MatrixTensors, rows: int, columns: int, settings: Json) -> Stored:
        weight = Weight("plain", tensors.open("weight", rows, columns))
        return Stored(weight, fetch=partial(tensors.fetch, "weight"))
