"""A table says what becomes of each field of a request, so that none is ignored in silence."""

from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from msgspec import Struct

from candelabra.api.http.transport import Json, parse
from candelabra.api.workers.pausable import yield_point
from candelabra.errors import RequestError

T = TypeVar("T")
Refused = dict[str, tuple[Any, ...]]  # each field with the values, besides null, that are still accepted


class Table(Struct, Generic[T]):
    """The fields of one kind of JSON object. An unknown field is let through, as clients keep adding some."""

    honoured: type[T]  # the struct whose fields are read
    refused: Refused = {}
    harmless: frozenset[str] = frozenset()  # these cannot change what the model writes
    inner: "dict[str, Table[Any]]" = {}  # the tables of the objects, or lists of them, in some fields
    # For the objects of a history, whose types are many. Where this is false, the struct gets only the
    # object's type, and the whole object as `as_sent`: its fields may have any shape.
    reads: Callable[[Json], bool] | None = None

    def read(self, fields: Json) -> T:
        fields = self._set_aside(fields)
        self._check(fields, "")
        return parse(fields, self.honoured)

    def _set_aside(self, value: Any) -> Any:
        """A copy, since a request's work may be begun twice."""
        if isinstance(value, list) and (self.reads or self.inner):
            return list(map(self._set_aside, value))
        if not isinstance(value, dict):
            return value
        yield_point()
        if isinstance(kind := value.get("type") or "", str) and self.reads and not self.reads(value):
            return {"type": kind, "as_sent": value}
        return value | {name: self.inner[name]._set_aside(value[name]) for name in self.inner.keys() & value}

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
