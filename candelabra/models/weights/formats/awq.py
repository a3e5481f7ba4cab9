"""AWQ's GEMM layout: int32 words of eight 4-bit fields, packed along the outputs in a shuffled order.

qweight [K, N / 8], scales [G, N], qzeros [G, N / 8].
"""

import torch
from torch import Tensor

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.models.weights.formats import gptq
from candelabra.models.weights.formats.base import (
    PLAIN,
    QuantMethod,
    Scheme,
    TensorLayout,
    integer_scheme,
    require_config,
)
from candelabra.models.weights.formats.matrix_tensors import MatrixTensors
from candelabra.models.weights.formats.scales import grid_shape, group_size, likely_group_size, narrowed
from candelabra.models.weights.stored import Stored
from candelabra.models.weights.workers import for_each
from candelabra.ops.weight import Weight, unpack_fields
from candelabra.pretrained.resolved import Json

FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word holds each of its outputs
MIDDLE = 8  # the zero point of symmetric weights
CHUNK = 1 << 17  # words at a time, so that the temporaries stay in the processor's cache


class Awq(TensorLayout, QuantMethod):
    codes = ("qweight",)
    name = "awq"
    entries = gptq.ENTRIES

    def matches(self, tensors: MatrixTensors) -> bool:
        return tensors.has("qweight") and gptq.is_packed_along_outputs(tensors)

    def scheme(self, tensors: MatrixTensors, declared: Scheme) -> Scheme:
        columns, (count, _) = tensors.shape("qweight")[0], grid_shape(tensors, "scales")
        return Scheme("int4", likely_group_size(columns, count, declared.group), zeros=True)

    def read(self, tensors: MatrixTensors, rows: int, columns: int, settings: Json) -> Stored:
        require_config(tensors, settings)
        words = tensors.open("qweight", columns, rows // 8, dtypes=[torch.int32])
        scales, gain = narrowed(tensors.read("scales", None, rows).mT)
        count = scales.shape[-1]
        shuffled = unpack_fields(tensors.read("qzeros", count, rows // 8, dtypes=[torch.int32]), 4)
        is_symmetric = bool((shuffled == MIDDLE).all())
        zeros = None if is_symmetric else shuffled.unflatten(-1, (-1, 8))[..., FIELDS].flatten(-2).mT

        # `Weight` wants codes packed along the inputs. These stand for them until a rank has cut its shard.
        codes = torch.empty(*tensors.stack, columns // 8, rows, dtype=torch.int32, device="meta").mT

        def fetch(view: Tensor) -> Tensor:
            """Repack only the words under this view of `codes`."""
            word, row = divmod(int(view.storage_offset()), rows)
            height, width = view.shape[-2:]
            own = words[..., 8 * word : 8 * (word + width), row // 8 : ceil_div(row + height, 8)]
            return _repack(tensors.fetch("qweight", own)).mT[..., row % 8 : row % 8 + height, :]

        group = group_size(tensors.name, columns, count, settings.get("group_size"))
        return Stored(Weight("int4", codes, scales, zeros, gain=gain), group, fetch=fetch)

    def check(self, config: Json) -> None:
        gptq.check_dynamic(config)
        super().check(config)
        version = str(config.get("version") or config.get("checkpoint_format") or "gemm").lower()
        if version != "gemm":
            raise CandelabraError(f"the AWQ layout `{version}` is not supported, only gemm")

    def settings(self, config: Json, module: str) -> Json:
        return config | (gptq.dynamic_overrides(config, module) or {})

    def declared(self, config: Json, module: str) -> Scheme:
        if module == "lm_head":
            return PLAIN
        return integer_scheme(config.get("bits", 4), config.get("group_size", 128), symmetric=False)


def _repack(words: Tensor) -> Tensor:  # [..., K, N / 8] -> [..., K / 8, N], packed along the inputs
    *stack, columns, width = words.shape
    blocks = words.reshape(-1, 8, width)
    out = words.new_empty(len(blocks), width, 8)

    def transpose(chunk: slice) -> None:
        """Eight words are a square of 8 x 8 fields.

        To transpose it, swap its two off-diagonal quarters, then do so within each quarter, and once more.
        """
        x = blocks[chunk].clone()
        for side, mask in (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F):
            upper, lower = x.unflatten(1, (-1, 2, side)).unbind(2)
            difference = (upper >> (4 * side)).bitwise_xor_(lower).bitwise_and_(mask)
            lower ^= difference
            upper ^= difference << (4 * side)
        out[chunk] = x[:, FIELDS].mT

    step = max(1, CHUNK // (8 * width))
    for_each(transpose, [slice(start, start + step) for start in range(0, len(blocks), step)])
    return out.view(*stack, columns // 8, 8 * width)
