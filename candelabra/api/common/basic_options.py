"""The fields that may stand in the request itself or, as Ollama has them, in its `options`."""

from typing import Annotated

from msgspec import Meta

from candelabra.api.reply.sampling import RepetitionPenalty, SamplingOptions

Unlimited = Annotated[int, Meta(ge=-1)]  # llama.cpp and vLLM write -1 for "no limit"
TokenLimit = Annotated[int, Meta(ge=-2)]  # and -2 has meant "until the context is full", which is the same
Stops = str | list[str | None]


class BasicOptions(SamplingOptions, kw_only=True):
    seed: int | None = None
    num_predict: TokenLimit | None = None
    stop: Stops | None = None
    repeat_penalty: RepetitionPenalty | None = None
    repeat_last_n: Unlimited | None = None
