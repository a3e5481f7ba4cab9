"""The forms that write a call as JSON: Hermes, Granite, Llama and Mistral."""

import hashlib
import json
import re

import msgspec

from candelabra.api.grammar.lark import Lark, either, literal
from candelabra.api.grammar.schemas import properties
from candelabra.api.http.transport import Json
from candelabra.api.reply.calls.syntax import CallSink, CallSyntax
from candelabra.api.reply.parsing.reader import Emit, Parsing, Reader
from candelabra.api.tools import NAME_LETTER

NAME = re.compile(NAME_LETTER + "*")
SCALAR = re.compile(r"[\w.+-]*")
IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
BETWEEN = re.compile(r'[^"{}\[\]<]*')
ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", "id", *ARGUMENT_KEYS)


class JsonCalls(CallSyntax):
    """Reads any of the forms, as models mix them up: an object, a list of them, or several in a row."""

    arguments_key = "arguments"

    def read(self, reader: Reader, sink: CallSink) -> Parsing[bool]:
        yield from reader.accept(*self.openers)
        yield from reader.take_space()
        return (yield from self.read_body(reader, sink))

    def read_body(self, reader: Reader, sink: CallSink) -> Parsing[bool]:
        listed = yield from reader.accept("[")
        while True:
            yield from reader.take_space()
            if not (yield from read_object(reader, sink)):
                return False
            yield from reader.take_space()
            yield from reader.accept(",", ";")
            yield from reader.take_space()
            if not (yield from reader.looking_at("{")):
                break
        if listed:
            yield from reader.accept("]")
            yield from reader.take_space()
        yield from reader.accept("</tool_call>")
        if reader.cut and reader.ran_out:
            reader.drop_rest()
        return True

    def as_json(self, call: Json) -> str:
        function = call["function"]
        fields = {"name": function["name"], self.arguments_key: function["arguments"]}
        return json.dumps(fields, ensure_ascii=False)

    def any_object(self, lark: Lark, tools: dict[str, Json | None]) -> str:
        """A rule for one call to any of the tools."""

        def call(name: str, schema: Json | None) -> str:
            head = literal(f'{{"name": "{name}", "{self.arguments_key}":')
            return f'{head} " " {arguments(lark, schema)} "}}"'

        return lark.rule(either(call(*tool) for tool in tools.items()))


class Hermes(JsonCalls):
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>` for each call."""

    openers = ("<tool_call>",)
    inner_tags = ("</tool_call>",)

    def write(self, calls: list[Json]) -> str:
        return "\n".join(f"<tool_call>\n{self.as_json(call)}\n</tool_call>" for call in calls)

    def grammar(self, lark: Lark, tools: dict[str, Json | None], parallel: bool) -> str:
        call = lark.rule(rf'"\n" {self.any_object(lark, tools)} "\n" {lark.tag("</tool_call>")}')
        return rf'{call} ("\n" {lark.tag("<tool_call>")} {call})*' if parallel else call


class Granite(JsonCalls):
    """`<|tool_call|>[{"name": ..., "arguments": {...}}, ...]`"""

    openers: tuple[str, ...] = ("<|tool_call|>", "<tool_call>")  # Granite 3.1 writes either, or neither
    bare: tuple[str, ...] = ("[",)

    def write(self, calls: list[Json]) -> str:
        return f"{self.openers[0]}[{', '.join(map(self.as_json, calls))}]"

    def grammar(self, lark: Lark, tools: dict[str, Json | None], parallel: bool) -> str:
        call = self.any_object(lark, tools)
        return f'"[" {call} (", " {call})* "]"' if parallel else f'"[" {call} "]"'


class Llama(JsonCalls):
    """`{"name": ..., "parameters": {...}}` as the whole answer."""

    openers = ("<|python_tag|>",)
    bare = ("{",)
    announced = False
    arguments_key = "parameters"

    def write(self, calls: list[Json]) -> str:
        return "; ".join(map(self.as_json, calls))

    def grammar(self, lark: Lark, tools: dict[str, Json | None], parallel: bool) -> str:
        return self.any_object(lark, tools)  # its template allows one call a turn


class Mistral(Granite):
    """A list, like Granite's, or in newer models `[TOOL_CALLS]name[CALL_ID]id[ARGS]{...}` for each call."""

    openers = ("[TOOL_CALLS]",)
    bare = ()
    inner_tags = ("[CALL_ID]", "[ARGS]")

    def __init__(self, template: str) -> None:
        self._named, self._with_id = "[ARGS]" in template, "[CALL_ID]" in template

    def read_body(self, reader: Reader, sink: CallSink) -> Parsing[bool]:
        if not (name := (yield from reader.take_run(NAME))):
            return (yield from super().read_body(reader, sink))
        if (yield from reader.accept("[CALL_ID]")):
            yield from reader.take_run(NAME)
        if (yield from reader.accept("[ARGS]")):
            yield from reader.take_space()
        if not (yield from reader.looking_at("{")) or not sink.begin(name):
            return False
        sink.end((yield from copy_value(reader, sink.add)))
        return True

    def grammar(self, lark: Lark, tools: dict[str, Json | None], parallel: bool) -> str:
        if not self._named:
            return super().grammar(lark, tools, parallel)
        call_id = f"({lark.tag('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)? " if self._with_id else ""
        middle = call_id + lark.tag("[ARGS]")
        call = lark.rule(either(f"{literal(name)} {middle} {arguments(lark, tools[name])}" for name in tools))
        return f"{call} ({lark.tag('[TOOL_CALLS]')} {call})*" if parallel else call

    def call_id(self, given: str) -> str:
        if re.fullmatch("[a-zA-Z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def arguments(lark: Lark, schema: Json | None) -> str:
    # A tool's author lists all its parameters, but JSON Schema would let a model invent more.
    closed = {"additionalProperties": False} if schema and "properties" in schema else {}
    return lark.json({"type": "object"} | closed | (schema or {}))


def read_object(reader: Reader, sink: CallSink) -> Parsing[bool]:
    """One call. Its arguments go out as they come if its name came first, and otherwise wait for the name."""
    if not (yield from reader.accept("{")):
        return False
    name = ""
    given: str | None = None  # arguments that could not go out as they came
    whole: bool | None = None  # None until the arguments have gone out
    keys: set[str] = set()
    while key := (yield from read_key(reader)):
        keys.add(key)
        if whole is None and sink.offered_only and key not in CALL_KEYS:
            return False
        if key in ARGUMENT_KEYS and whole is None and name and (yield from reader.looking_at("{")):
            if not sink.begin(name):
                return False
            whole = yield from copy_value(reader, sink.add)
        elif (value := (yield from read_value(reader))) is None:
            break
        elif key == "name":
            name = unquoted(value) or ""
        elif key in ARGUMENT_KEYS:  # some models write the object inside a string
            given = "{}" if value in ("null", '""', "[]") else unquoted(value) or value
        yield from reader.take_space()
        yield from reader.accept(",")
    closed = yield from reader.accept("}")
    if whole is None:
        if (given is None and (sink.offered_only or not closed)) or not sink.begin(name):
            return False
        sink.add(given or "{}")
        whole = given is not None or keys.isdisjoint(ARGUMENT_KEYS)
    # A parameter that stands beside the arguments is missing from them.
    strays = keys.difference(CALL_KEYS)
    sink.end(whole and not (strays and strays & properties(sink.schemas.get(name, {})).keys()))
    return True


def read_key(reader: Reader) -> Parsing[str | None]:
    yield from reader.take_space()
    key = (yield from read_value(reader)) if (yield from reader.looking_at('"')) else None
    yield from reader.take_space()
    if key is None or not (yield from reader.accept(":")):
        return None
    yield from reader.take_space()
    return unquoted(key)


def read_value(reader: Reader) -> Parsing[str | None]:
    parts: list[str] = []
    return "".join(parts) if (yield from copy_value(reader, parts.append)) else None


def unquoted(value: str) -> str | None:
    try:
        return msgspec.json.decode(value, type=str)
    except msgspec.DecodeError:
        return None


def copy_value(reader: Reader, emit: Emit) -> Parsing[bool]:
    """Pass on one JSON value, and say whether it ended. Only strings and brackets are followed."""
    if not (yield from reader.looking_at('"', "{", "[")):
        emit(scalar := (yield from reader.take_run(SCALAR)))
        return bool(scalar)
    depth = 0
    while mark := (yield from reader.accept(*'"{[]}')):
        emit(mark)
        if mark in "{[":
            depth += 1
        elif mark in "]}":
            depth -= 1
        elif not (yield from copy_string(reader, emit)):
            return False
        if not depth:
            return True
        yield from reader.copy_run(BETWEEN, emit)
    return False


def copy_string(reader: Reader, emit: Emit) -> Parsing[bool]:
    """The rest of a string, with the escapes that the model forgot."""
    while True:
        yield from reader.copy_run(IN_STRING, emit)
        mark = reader.take(1)
        if mark in ("", '"'):
            emit(mark)
            return bool(mark)
        if mark != "\\":
            emit(json.dumps(mark)[1:-1])
        elif (yield from reader.peek()):
            escaped = yield from reader.accept(*'"\\/bfnrtu')
            emit("\\" + (escaped or "\\"))  # a backslash that escapes nothing stands for itself
