"""The ways to ask for structured output."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from candelabra.api.http.body import read_embedded
from candelabra.api.http.transport import Json
from candelabra.api.reply.grammar_builder import Shape
from candelabra.errors import RequestError

Words = Annotated[list[str], Meta(min_length=1)]


class NamedSchema(Struct):
    schema: Json | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(NamedSchema):
    """Chat has the schema under `json_schema`, and the other dialects beside `type`."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None

    def shapes(self, param: str, always_strict: bool = False) -> list[Shape]:
        named = self.json_schema or NamedSchema()
        schema = self.schema if named.schema is None else named.schema
        kind = self.type or ("text" if schema is None and self.json_schema is None else "json_schema")
        if kind == "json_schema" and schema is None:
            raise RequestError(f"`{param}` of type `json_schema` needs a `schema`", param)
        if kind == "text" and schema is not None:
            raise RequestError(f"`{param}` of type `text` takes no `schema`", param)
        strict = always_strict or bool(named.strict or self.strict)
        schema = {"type": "object"} if schema is None else schema
        return [] if kind == "text" else [Shape("schema", schema, param, strict)]

    def note(self) -> str:
        """What the model is told."""
        description = (self.json_schema and self.json_schema.description) or self.description
        return f"The format of your answer: {description}" if description else ""


class StructuredOutputs(Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Words | None = None

    def shapes(self, param: str) -> list[Shape]:
        schema = read_embedded(self.json, param) if isinstance(self.json, str) else self.json
        shapes = [
            Shape("schema", schema, param),
            Shape("schema", {"type": "object"} if self.json_object else None, param),
            Shape("regex", self.regex, param),
            Shape("choice", self.choice, param),
        ]
        return [shape for shape in shapes if shape.value is not None]


def only_shape(shapes: list[Shape]) -> Shape | None:
    """A client may say the same thing in two ways, for servers that know only one of them."""
    for shape in shapes[1:]:
        if (shape.kind, shape.value) != (shapes[0].kind, shapes[0].value):
            raise RequestError("a request may ask for only one kind of structured output", shape.param)
    return max(shapes, key=lambda shape: shape.strict, default=None)
