"""Typed access to a config, with errors that name the file and the entry."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from candelabra.errors import CandelabraError

T = TypeVar("T")
INT32_LIMIT = 2**31


@dataclass(frozen=True)
class Entries:
    """One JSON object of a config.

    transformers has filled in each architecture's defaults, and dropped the entries that it never reads.
    So a `default` here is for the architectures that do not have the entry at all.
    """

    values: dict[str, Any]
    path: Path

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        value = self.values.get(name)
        if value is None and default is None:
            raise CandelabraError(f"{self.path} lacks `{name}`")
        try:
            return msgspec.convert(default if value is None else value, kind)
        except (msgspec.ValidationError, UnicodeEncodeError) as error:
            raise CandelabraError(f"{self.path}: `{name}` is {value!r}. {error}") from None

    def size(self, name: str, default: int | None = None) -> int:
        """A positive integer."""
        value = self.get(name, int, default)
        self.positive(name, default)
        return value

    def positive(self, name: str, default: float | None = None, limit: float = INT32_LIMIT) -> float:
        value = self.get(name, float, default)
        self.require(value > 0, f"`{name}` is {value:g}, and must be positive")
        self.require(value < limit, f"`{name}` is too large")
        return value

    def nested(self, name: str) -> "Entries":
        """The object under this name. An entry that is null counts as absent."""
        values = self.get(name, dict)
        return Entries({key: value for key, value in values.items() if value is not None}, self.path)

    def require(self, condition: bool, what: str) -> None:
        if not condition:
            raise CandelabraError(f"{self.path}: {what}")
