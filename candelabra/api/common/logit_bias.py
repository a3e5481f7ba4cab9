"""`logit_bias` in OpenAI's form, and in llama.cpp's: as pairs, for a text, and with false to bar a token."""

import re
from typing import Annotated

from msgspec import Meta

from candelabra.api.biases import BARRED
from candelabra.errors import RequestError
from candelabra.limits import MAX_LOGIT_BIAS

Bias = Annotated[float, Meta(ge=BARRED, le=-BARRED)] | bool  # llama.cpp has no bound of 100
Text = Annotated[str, Meta(max_length=1024)]
LogitBias = (
    Annotated[dict[Text, Bias], Meta(max_length=MAX_LOGIT_BIAS)]
    | Annotated[list[tuple[int | Text, Bias]], Meta(max_length=MAX_LOGIT_BIAS)]
)
TOKEN_ID = re.compile(r"-?[0-9]+")


def biases(given: LogitBias | None) -> list[tuple[int | str, float]]:
    """Each token id or text, with its bias."""
    if isinstance(given, dict):  # a key is always a string, so there digits are an id
        given = [(int(key) if TOKEN_ID.fullmatch(key) else key, bias) for key, bias in given.items()]
    if any(bias is True for _, bias in given or ()):
        raise RequestError("a `logit_bias` is a number, or false to bar the token", "logit_bias")
    return [(target, BARRED if bias is False else bias) for target, bias in given or ()]
