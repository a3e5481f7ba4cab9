"""The fields that chat and completions share, and that the other dialects have no answer for."""

from typing import Annotated

from msgspec import Meta, Struct

from candelabra.limits import MAX_LOGPROBS

Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Choices = Annotated[int, Meta(ge=1)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
