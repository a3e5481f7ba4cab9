"""Write a call's arguments as one JSON object, whichever form the model gave them in."""

from typing import Any

from candelabra.api.grammar import schemas
from candelabra.api.http.transport import Json
from candelabra.api.reply.calls.loose_json import encode
from candelabra.api.reply.calls.value_types import ValueTypes, converted
from candelabra.api.reply.parsing.reader import Emit

ARGUMENT_KEYS = ("arguments", "parameters")  # what the JSON forms call the arguments as a whole


class Arguments:
    """The arguments of one call. A string can go out as it comes, and any other value goes once whole."""

    def __init__(self, emit: Emit, schema: Json, enforced: bool) -> None:
        self.emit, self.schema = emit, schema
        self.enforced = enforced  # a grammar held the model to the schema, so there is nothing to mend
        self.types, self.listed = ValueTypes(schema), schemas.properties(schema)
        self._given: set[str] = set()
        emit("{")

    @property
    def missing(self) -> list[str]:
        """The parameters that the tool lists and the call has not given yet."""
        return [key for key in self.listed if key not in self._given]

    @property
    def suffice(self) -> bool:
        """Whether there are some, and all the required ones among them."""
        nodes = schemas.branches(self.schema, self.schema)
        required = {str(key) for node in nodes for key in schemas.as_list(node.get("required"))}
        return bool(self._given) and required <= self._given

    def is_text(self, key: str) -> bool:
        """Whether a string under this key stays as it is."""
        return self.enforced or ("string" in self.types.at((key,)) and not self._is_wrapper(key))

    def start(self, key: str) -> None:
        """Write a key, whose value the caller then passes to `emit`."""
        self.emit(f"{', ' if self._given else ''}{encode(key)}: ")
        self._given.add(key)

    def put(self, key: str, value: Any) -> None:
        members = as_object(value) if self._is_wrapper(key) else None
        for name, item in ({key: value} if members is None else members).items():
            self.start(name)
            self.emit(encode(item if self.enforced else self.types.fitted(item, (name,))))

    def close(self) -> None:
        self.emit("}")

    def _is_wrapper(self, key: str) -> bool:
        """Models that mix two forms wrap the parameters in a further `arguments`."""
        return key in ARGUMENT_KEYS and bool(self.listed) and key not in self.listed and not self.enforced


def as_object(value: Any) -> Json | None:
    """An object, also one that was encoded as a string, once or more."""
    value = converted(value, frozenset({"object"}))
    return value if isinstance(value, dict) else None
