"""The optional paths, in the order in which they are tried: the largest expected gain first."""

from typing import Any, NamedTuple

from candelabra.ops.cuda.tuning import Tuning

# How far a product's outputs may lie from the plain path's, over their size.
REORDERED = 0.015  # sums in another order, and weights rounded to 16 bits
ROUNDED_TO_FP8 = 0.08  # fp8 is 2.7% off, and an MLP rounds for three products


class Option(NamedTuple):
    name: str  # for the user, and in the file of findings
    changes: dict[str, Any]  # to a `Tuning`
    tokens: int = 1  # in the step that it is tried on
    tolerance: float = 0  # without one, it may not change a bit

    @property
    def changes_bits(self) -> bool:
        return self.tolerance > 0

    @property
    def least_gain(self) -> float:
        """Less may be noise. A choice that changes bits has to be worth more."""
        return 0.03 if self.changes_bits else 0.01

    def applied_to(self, tuning: Tuning) -> Tuning:
        return tuning._replace(**self.changes)


OVERLAP = Option("overlapped launches", {"overlap": True})
OPTIONS = (
    OVERLAP,
    Option("4 KiB of prefetch for each warp", {"warp_bytes": 4 << 10}),
    # Blocks that split K pay a second trip to memory, which a few idle multiprocessors may not repay.
    Option("fewer split sums", {"fill": 0.9}, tolerance=REORDERED),
    Option("norms folded into products", {"folded_tokens": 1}),
    Option("5 MiB of prefetch for the next product", {"upcoming_bytes": 5 << 20}),
    Option("18 MiB of prefetch for the next product", {"upcoming_bytes": 18 << 20}),
    Option("16 KiB of prefetch for each warp", {"warp_bytes": 16 << 10}),
    Option("norms folded into products with drafts", {"folded_tokens": 4}, tokens=4),
    Option("a launch of its own for the router's norm", {"router_folded_tokens": 0}),
    Option("cuBLAS above 512 tokens", {"unpack_tokens": 512}, tokens=576, tolerance=REORDERED),
    Option("cuBLAS above 256 tokens", {"unpack_tokens": 256}, tokens=320, tolerance=REORDERED),
    Option(
        "fp8 tensor cores above 1,024 tokens", {"fp8_tokens": 1024}, tokens=1088, tolerance=ROUNDED_TO_FP8
    ),
    Option("fp8 tensor cores above 256 tokens", {"fp8_tokens": 256}, tokens=320, tolerance=ROUNDED_TO_FP8),
)
