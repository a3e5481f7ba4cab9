"""A table says what becomes of each field of a request, so that none is ignored in silence."""

from typing import Any, Generic, NoReturn, TypeVar

from msgspec import Struct

from candelabra.api.http.transport import Json, parse
from candelabra.errors import RequestError

T = TypeVar("T")
Refused = dict[str, tuple[Any, ...]]  # each field with the values, besides null, that are still accepted


class Table(Struct, Generic[T]):
    """The fields of one kind of JSON object. An unknown field is let through, as clients keep adding some."""

    honoured: type[T]  # the struct whose fields are read
    refused: Refused = {}
    harmless: frozenset[str] = frozenset()  # these cannot change what the model writes
    inner: "dict[str, Table[Any]]" = {}  # the tables of the objects, or lists of them, in some fields

    def read(self, fields: Json) -> T:
        self._check(fields, "")
        return parse(fields, self.honoured)

    def _check(self, value: object, path: str) -> None:
        if isinstance(value, list):
            for index, item in enumerate(value):
                self._check(item, f"{path}[{index}]")
        elif isinstance(value, dict):
            prefix = f"{path}." if path else ""
            for name, given in value.items():
                if name in self.refused and given not in (None, *self.refused[name]):
                    refuse(prefix + name)
                if name in self.inner:
                    self.inner[name]._check(given, prefix + name)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def refuse(path: str, circumstance: str = "") -> NoReturn:
    """`path` leads from the body to the field, as in `messages[0].audio`."""
    param = path.partition(".")[0].partition("[")[0]
    raise RequestError(f"`{path}` is not supported {circumstance}".strip(), param, "unsupported_parameter")


class NoFields(Struct):
    """For an object of which no field is read."""
