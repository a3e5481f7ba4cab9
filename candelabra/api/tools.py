"""The tools that a request offers, in any dialect."""

import logging
import re
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from candelabra.api.transport import Json
from candelabra.errors import RequestError

log = logging.getLogger(__name__)

ToolMode = Literal["auto", "none", "required"]

NAME_LETTER = r'[^\s<>"\\{}\[\]]'  # any other would end the name in some model's syntax


class Tool(Struct, frozen=True):
    name: str
    parameters: Json
    strict: bool
    spec: Json  # what the template shows

    def __post_init__(self) -> None:
        if not re.fullmatch(NAME_LETTER + "{1,256}", self.name):
            raise RequestError(
                f"the tool name {self.name[:300]!r} must have 1 to 256 characters, "
                "and no space, quote, backslash or bracket",
                "tools",
            )


class ToolChoice(Struct, frozen=True):
    mode: ToolMode = "auto"
    names: tuple[str, ...] | None = None  # the only tools that may be called
    parallel: bool = True


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Tool:
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return Tool(name, parameters, bool(strict), {"type": "function", "function": function})


@lru_cache(64)  # an agent repeats its tools with every request
def note_hosted_tools(kinds: frozenset[str]) -> None:
    if kinds:
        log.warning("leaving out tools that only a vendor's servers can run: %.300r", sorted(kinds))
