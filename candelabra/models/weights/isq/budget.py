"""The schemes of `--isq int4`: the bits of llama.cpp's Q4_K_M, spent where they lower the error most."""

from collections import Counter
from typing import NamedTuple

import torch

from candelabra.models.config import ModelConfig
from candelabra.models.weights.formats.base import Scheme, empty_weight
from candelabra.models.weights.isq.roles import Matrices, Role, census
from candelabra.models.weights.isq.rounding import fitted

# The schemes to choose from, with the divergence that each causes, as a share of the first's.
ERRORS = {
    Scheme("int4", 32, block=256, minimums=True): 1.0,  # 4.63 bits a weight
    Scheme("int5", 128, minimums=True): 0.45,  # 5.25
    Scheme("int5", 32, block=256, minimums=True): 0.24,  # 5.63
    Scheme("int6", 32, block=256): 0.1,  # 6.31
}
# The divergence that a role causes in the first scheme, over all layers, in hundredths of a nat. It changes
# little with a role's size, so small matrices are worth the most bits. These are rounded from the Fisher
# information of SmolLM2-135M, SmolLM3-3B and Granite 1B. Those lack the last three roles, which are judged by
# their likeness to the others.
SENSITIVITY: dict[Role, float] = {
    "embedding": 1,
    "head": 5,
    "query": 0.7,
    "key_value": 4,
    "mixer_output": 1.5,
    "gate_up": 6,
    "down": 4,
    "delta_input": 5,
    "delta_gates": 1,
    "shared_expert": 3,
}


class Mix(NamedTuple):
    """A scheme for each of some roles."""

    bits: int
    divergence: float
    schemes: dict[Role, Scheme]


def within_q4_k_m(config: ModelConfig) -> dict[Role, Scheme]:
    """The mix of least divergence that fits, or the smallest if none does."""
    matrices = Counter(census(config))
    budget = sum(count * q4_k_m_bits(each) for each, count in matrices.items())
    mixes = [Mix(0, 0.0, {})]
    for role, sensitivity in SENSITIVITY.items():
        own = [(each, count) for each, count in matrices.items() if each.role == role]
        longer = []
        for scheme, error in ERRORS.items():
            bits = sum(count * each.rows * row_bits(scheme, each.columns) for each, count in own)
            longer += [
                Mix(mix.bits + bits, mix.divergence + sensitivity * error, mix.schemes | {role: scheme})
                for mix in mixes
            ]
        mixes = _frontier(longer)
    return next((mix for mix in reversed(mixes) if mix.bits <= budget), mixes[0]).schemes


def _frontier(mixes: list[Mix]) -> list[Mix]:
    """Those that are better than every smaller one, from the smallest up."""
    kept: list[Mix] = []
    for mix in sorted(mixes, key=lambda mix: (mix.bits, mix.divergence)):
        if not kept or mix.divergence < kept[-1].divergence:
            kept.append(mix)
    return kept


def q4_k_m_bits(matrices: Matrices) -> float:
    """It has Q4_K and Q6_K. Where 256 does not divide the columns, it falls back to Q5_0 and Q8_0."""
    usual, favoured = (5.5, 8.5) if matrices.columns % 256 else (4.5, 6.5625)
    return matrices.columns * (usual * matrices.rows + (favoured - usual) * matrices.favoured_rows)


def row_bits(scheme: Scheme, columns: int) -> int:
    return 8 * empty_weight(fitted(scheme, columns), (1, columns), torch.device("meta")).nbytes
