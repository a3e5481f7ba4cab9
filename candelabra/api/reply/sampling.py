"""The sampling options that a request or generation_config.json may set, and the values each may take."""

import hashlib
import secrets
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from candelabra.comm.messages import Sampling

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
MaxTokens = Annotated[int, Meta(ge=1)]

# Below this the kernels' fp32 reciprocals and sums stop being meaningful.
TINY = 1e-6


class SamplingOptions(Struct, kw_only=True):
    """None leaves an option at its default."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None

    def over(self, defaults: Sampling) -> Sampling:
        given = {name: getattr(self, name) for name in SamplingOptions.__struct_fields__}
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})


def for_kernels(sampling: Sampling, vocab: int) -> Sampling:
    """The same distribution, without the extreme values."""
    return replace(
        sampling,
        temperature=sampling.temperature if sampling.temperature >= TINY else 0.0,
        top_k=sampling.top_k if 0 < sampling.top_k < vocab else 0,
        top_p=max(sampling.top_p, TINY),
    )


def choice_seed(seed: int | None, choice: int) -> int:
    """A signed 64-bit seed. Hashing keeps choice 1 of seed 7 from repeating choice 0 of seed 8."""
    if seed is None or seed == -1:  # vLLM and llama.cpp read -1 as "random"
        bits = secrets.token_bytes(8)
    else:
        bits = hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest()
    return int.from_bytes(bits, signed=True)
