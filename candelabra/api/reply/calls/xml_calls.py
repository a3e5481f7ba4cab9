"""Qwen's form, where values stand bare between tags and only the tool's schema tells their types.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import json
import re
from typing import Any

import msgspec

from candelabra.api.grammar import schemas
from candelabra.api.grammar.lark import Lark, either, literal
from candelabra.api.grammar.references import follow
from candelabra.api.http.transport import Json
from candelabra.api.reply.calls.syntax import CallSink, CallSyntax
from candelabra.api.reply.parsing.reader import Emit, Parsing, Reader
from candelabra.api.tools import NAME_LETTER
from candelabra.errors import RequestError

CALL, END_CALL = "<tool_call>", "</tool_call>"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
END_VALUE = "\n" + END_PARAMETER

NAME = re.compile(NAME_LETTER + "*")
KEY = re.compile(r"[^<>\n]*")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# How a value of each kind, other than a string, can begin.
INITIALS = schemas.WORDS | {"number": tuple("-0123456789"), "array": ("[",), "object": ("{",)}


class XmlCalls(CallSyntax):
    openers = (CALL,)
    inner_tags = (END_CALL,)

    def read(self, reader: Reader, sink: CallSink) -> Parsing[bool]:
        yield from reader.accept(CALL)
        yield from reader.take_space()
        if not (yield from reader.accept(FUNCTION)):
            return False
        name = yield from reader.take_run(NAME)
        if not (yield from reader.accept(">")):
            return False
        yield from reader.take_space()
        if not (yield from reader.looking_at(PARAMETER, END_FUNCTION, END_CALL)) or not sink.begin(name):
            return False
        sink.end((yield from ArgumentReader(reader, sink, name).read()))
        for closer in END_FUNCTION, END_CALL:
            yield from reader.accept(closer)
            yield from reader.take_space()
        if reader.cut and reader.ran_out:
            reader.drop_rest()
        return True

    def write(self, calls: list[Json]) -> str:
        def parameter(key: str, value: Any) -> str:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            return f"{PARAMETER}{key}>\n{text}{END_VALUE}\n"

        return "\n".join(
            f"{CALL}\n{FUNCTION}{call['function']['name']}>\n"
            + "".join(parameter(*item) for item in call["function"]["arguments"].items())
            + f"{END_FUNCTION}\n{END_CALL}"
            for call in calls
        )

    def grammar(self, lark: Lark, tools: dict[str, Json | None], parallel: bool) -> str:
        text, newline = lark.up_to(END_VALUE), literal("\n")
        anything = lark.rule(rf"{literal(PARAMETER)} /[^<>\n]+>\n/ {text} {newline}")

        def parameter(key: str, schema: Any, root: Json, required: bool) -> str:
            if not KEY.fullmatch(key):
                raise RequestError(f"this model cannot write a parameter named {key!r}", "tools")
            words = schemas.spellings(schema, root)
            if words is None:
                value = f"{lark.json(schemas.detached(schema, root))} {literal(END_VALUE)}"
            else:
                value = text if None in words else either(literal(f"{word}{END_VALUE}") for word in words)
            head = literal(f"{PARAMETER}{key}>\n")
            return lark.rule(f"{head} {value} {newline}") + ("" if required else "?")

        def parameters(root: Json | None) -> str:
            if root is None:
                return f"{anything}*"
            nodes = list(schemas.branches(root, root))
            if any("anyOf" in node or "oneOf" in node for node in nodes):
                raise RequestError("this model's calls cannot be held to a choice between objects", "tools")
            required = [str(key) for node in nodes for key in schemas.as_list(node.get("required"))]
            keys = dict.fromkeys([*schemas.properties(root), *required])
            is_open = all(
                node.get("additionalProperties", "properties" not in node) is True for node in nodes
            )
            if is_open and not keys:
                return f"{anything}*"
            demands = {key: schemas.parameter(key, root) for key in keys}
            return " ".join(
                parameter(key, schema, root, key in required)
                for key, schema in demands.items()
                if schema is not False or key in required
            )

        functions = (
            literal(f"\n{FUNCTION}{name}>\n") + " " + parameters(root) for name, root in tools.items()
        )
        call = lark.rule(f"{either(functions)} {literal(END_FUNCTION)} {newline} {lark.tag(END_CALL)}")
        return f"{call} ({newline} {lark.tag(CALL)} {call})*" if parallel else call

    def unenforced_keyword(self, parameters: Json) -> str | None:
        """The grammar holds each parameter to its schema, and knows which are required. That is all."""
        nodes = list(schemas.branches(parameters, parameters))
        required = {str(key) for node in nodes for key in schemas.as_list(node.get("required"))}
        keys = required.union(schemas.properties(parameters))
        for node in nodes:
            least, most, reference = node.get("minProperties"), node.get("maxProperties"), node.get("$ref")
            faults = {key: key in node for key in ("anyOf", "oneOf", "enum", "const", "patternProperties")}
            faults |= {
                "type": "object" not in schemas.as_list(node.get("type", "object")),
                "minProperties": isinstance(least, int) and least > len(required),
                "maxProperties": isinstance(most, int) and (most < len(keys) or not keys),
                "$ref": isinstance(reference, str) and follow(reference, parameters) is None,
            }
            if keyword := next((keyword for keyword, fault in faults.items() if fault), None):
                return keyword
        return None


class ArgumentReader:
    """Turns a call's parameters into JSON. A string goes out as it comes, any other value once whole."""

    def __init__(self, reader: Reader, sink: CallSink, name: str) -> None:
        self._reader, self._emit = reader, sink.add
        self._root = sink.schemas.get(name, {})
        self._enforced = name in sink.enforced
        self._known = schemas.properties(self._root)
        self._given: set[str] = set()

    def read(self) -> Parsing[bool]:
        """Whether the call is whole. If not, the JSON stays open, so that no client runs half a call."""
        reader = self._reader
        self._emit("{")
        while (yield from reader.accept(PARAMETER)):
            key = yield from reader.take_run(KEY)
            if not (yield from reader.accept(">")):
                return False
            self._emit(f"{', ' if self._given else ''}{quoted(key)}: ")
            self._given.add(key)
            if not (yield from self._value(self._schema(key))):
                return False
            yield from reader.take_space()
        if not (yield from reader.looking_at(END_FUNCTION, END_CALL)):
            return False
        self._emit("}")
        return True

    def _schema(self, key: str) -> Any:
        if self._enforced:
            return schemas.parameter(key, self._root)
        return self._known.get(key, self._root.get("additionalProperties"))

    def _value(self, schema: Any) -> Parsing[bool]:
        reader, kinds = self._reader, schemas.kinds(schema, self._root)
        if self._enforced and schemas.spellings(schema, self._root) is None:
            kinds = set()  # the grammar had it written as JSON, even if it is a string
        if not (yield from reader.accept("\n")) and not (yield from reader.peek()):
            return False
        initials = [word for kind in kinds for word in INITIALS.get(kind, ())]
        if "string" in kinds and not (yield from reader.looking_at(*initials)):
            self._emit('"')
            if whole := (yield from self._text(lambda text: self._emit(quoted(text)[1:-1]))):
                self._emit('"')
            return whole
        parts: list[str] = []
        if whole := (yield from self._text(parts.append)):
            self._emit(typed("".join(parts), kinds))
        return whole

    def _text(self, emit: Emit) -> Parsing[bool]:
        """A value's text. Models drop a newline or a closing tag, and a text may itself mention the tag."""
        reader, closers = self._reader, (END_VALUE,) if self._enforced else (END_VALUE, END_PARAMETER)
        unclosed = [f"\n{PARAMETER}{key}>" for key in self._known if key not in self._given]
        ends = closers if self._enforced else (*closers, f"\n{END_FUNCTION}\n{END_CALL}", *unclosed)
        while (yield from reader.copy_until(ends, emit)):
            start = reader.mark()
            if not (yield from reader.accept(*closers)):
                return True
            yield from reader.take_space()
            reader.ran_out = False
            if (yield from reader.looking_at(PARAMETER, END_FUNCTION, END_CALL)) or not (
                yield from reader.peek()
            ):
                return True
            if reader.cut and reader.ran_out:
                return True
            # The value only mentions the tag. A newline after the mention may begin the true closer.
            reader.put_back(start, 1 if reader.since(start).endswith("\n") else 0)
            emit(reader.since(start))
        return False


def quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()


def typed(text: str, kinds: set[str]) -> str:
    """The JSON for a bare value. One that fits no kind is passed on for the client to refuse."""
    source = PYTHON_WORDS.get(text.strip(), text.strip())
    if not kinds:  # a grammar made it JSON
        return source
    try:
        kind = schemas.KINDS[type(msgspec.json.decode(source))]
    except (msgspec.DecodeError, RecursionError):
        return quoted(text)
    return quoted(text) if "string" in kinds and kind not in kinds else source
