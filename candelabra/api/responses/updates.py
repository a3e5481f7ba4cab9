"""The tools that items add to a conversation or take out of it."""

from msgspec import Struct

from candelabra.api.responses.tools import ResponsesTool, chosen_name, flat_name, flatten
from candelabra.api.workers.pausable import yield_point
from candelabra.errors import RequestError


class ToolEntry(ResponsesTool, omit_defaults=True):
    """A tool's definition or a reference to it. In `remove` the entry itself is the reference."""

    type: str = ""
    definition: ResponsesTool | None = None
    reference: ResponsesTool | None = None

    def names_among(self, known: set[str]) -> set[str]:
        """The functions that it stands for."""
        yield_point()
        tool = self.definition or self.reference or self
        if tool.type == "namespace":
            return {name for name in known if name.startswith(flat_name("", tool.name or "_"))}
        return known & {chosen_name(tool)}


class ToolUpdate(Struct, omit_defaults=True):
    """The `tools` of a `configuration_update`."""

    add: list[ToolEntry] = []
    remove: list[ToolEntry] = []
    replace: list[ToolEntry] | None = None

    def definitions(self) -> list[ResponsesTool]:
        return [entry.definition for entry in self._enabled() if entry.definition]

    def apply(self, offered: set[str], known: set[str]) -> set[str]:
        """The names of the functions that are offered after it."""
        yield_point()
        kept = offered if self.replace is None else set()
        removed = {name for entry in self.remove for name in entry.names_among(known)}
        return (kept - removed) | {name for entry in self._enabled() for name in entry.names_among(known)}

    def _enabled(self) -> list[ToolEntry]:
        return [*self.add, *(self.replace or ())]


def objection_to(tool: ResponsesTool) -> str | None:
    """Why a tool cannot be offered. In `tools` that is an error, but in a history it must not be."""
    yield_point()
    try:
        flatten([tool])
    except RequestError as error:
        return str(error)
    return None
