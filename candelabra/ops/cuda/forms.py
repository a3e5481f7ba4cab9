"""Which type of kernels/forms.cuh unpacks a matrix, and what each of its chunks takes."""

from dataclasses import dataclass
from functools import cached_property

from candelabra.ops.weight import BITS, Kind, Weight

TILE = 16  # rows
CHUNK = 64  # columns

# The runs of columns that one scale may cover. A matrix gets the longest that divides its groups.
SPANS = {
    "plain": (CHUNK,),
    **dict.fromkeys(("int4", "int5", "int6", "int8"), (16, 32, 64)),
    "fp8": (16, 64),
    "fp4": (16,),
}


@dataclass(frozen=True)
class Form:
    """How a matrix is quantized. `Weight` explains the words."""

    kind: Kind
    group: int
    block: int  # the group, unless there are subscales
    zeros: bool = False
    minimums: bool = False
    subscales: bool = False
    levels: tuple[int, ...] = ()

    @staticmethod
    def of(weight: Weight, columns: int) -> "Form":
        """A block that is the whole row grows with it, to the padded `columns`."""
        block, subscales = (
            columns if weight.block == weight.columns else weight.block,
            weight.subscales is not None,
        )
        assert not subscales or weight.group in (16, 32)
        group = weight.group if subscales else block
        zeros, minimums = weight.zeros is not None, weight.minimums is not None
        return Form(weight.kind, group, block, zeros, minimums, subscales, weight.levels)

    @cached_property
    def name(self) -> str:
        name = "Levels" if self.levels else self.kind.capitalize()
        if self.kind in ("plain", "fp4"):
            return name
        name = f"{'Asymmetric' * self.zeros}{'Affine' * self.minimums}{name}<{self.span}>"
        if not self.subscales:
            return name
        return f"{'InShortBlocks' if self.block % CHUNK else 'InBlocks'}<{name}>"

    @property
    def bits(self) -> int:
        return BITS.get(self.kind, 16)

    @cached_property
    def span(self) -> int:
        return max(span for span in SPANS[self.kind] if self.group % span == 0)

    @property
    def depth(self) -> int:
        """The most chunks that a warp of a decode kernel has in flight."""
        return 4 if (self.kind, self.span) in (("int4", 64), ("fp4", 16)) else 2

    @property
    def chunk_blocks(self) -> int:
        """The runs of columns in a chunk that may lie in different blocks."""
        return 1 if self.block % CHUNK == 0 and self.subscales else CHUNK // self.span

    @cached_property
    def chunk_parts(self) -> dict[str, int]:
        """The tensors of a `Weight` that are packed chunk by chunk, and the bytes of a row in each chunk."""
        high, groups = CHUNK * (self.bits % 4) // 8, self.subscales * CHUNK // self.span
        codes = CHUNK * self.bits // 8 - high
        sizes = {
            "codes": codes,
            "high_bits": high,
            "subscales": groups,
            "subminimums": self.minimums * groups,
        }
        return {name: size for name, size in sizes.items() if size}

    @cached_property
    def chunk_bytes(self) -> int:  # of one row
        return sum(self.chunk_parts.values())
