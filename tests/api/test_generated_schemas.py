"""The schemas that pydantic and zod write are accepted, and enforced as far as a grammar can."""

import json
import logging
import random
from pathlib import Path

import jsonschema
import pytest
import regex
from llguidance import LLTokenizer

from candelabra.api.grammar.patterns import restate
from candelabra.api.prompt.tokenizer import Tokenizer
from candelabra.api.reply.format import choose_format
from candelabra.api.reply.grammar_builder import AllowedCalls, GrammarBuilder, Shape, note_unenforced
from candelabra.api.tools import ToolChoice, function_tool
from candelabra.errors import RequestError
from testkit.small_models.small import write_tokenizer
from tests.api import test_grammars
from tests.api.dialects import HELLO, PATHS, REFUSAL, body_for, function, xml_call
from tests.api.pydantic_fields import FIELDS, ID, model_with
from tests.api.test_grammars import accepts
from tests.api.test_parsers import parse
from tests.api.test_strict import holding, strict_format, wander

allowed, vocabulary = test_grammars.allowed, test_grammars.vocabulary

# Each is an object with the one property `v`, and a value for that. The file holds what zod 4.6.7, and
# zod 3.25.76 with zod-to-json-schema 3.25.2, wrote for the types that are not plain.
SCHEMAS = json.loads(Path(__file__).with_name("zod_schemas.json").read_text("utf-8")) | {
    f"pydantic: {name}": (model_with(name).model_json_schema(), value) for name, (_, value) in FIELDS.items()
}
# With the keyword that `strict` refuses.
UNENFORCED = {
    "zod 3: set": "uniqueItems",
    "zod 4: jwt": "format",
    "zod 4: record_uuid": "propertyNames",
    "pydantic: Pattern": "format",
    "pydantic: PostgresDsn": "format",
    "pydantic: IPv4Network": "format",
    "pydantic: set": "uniqueItems",
    "pydantic: frozenset": "uniqueItems",
}


class Bytes:
    """Grammars over a vocabulary of single bytes."""

    def __init__(self, source):
        self.tokenizer, self.vocabulary = Tokenizer(source), LLTokenizer(source, eos_token=256)

    def reply(self, schema, strict):
        return self._builder(None).build("nothing", Shape("schema", schema, "format", strict), None)

    def call(self, name, schema, strict):
        calls = AllowedCalls([function_tool("f", "", schema, strict)], ToolChoice("required", None, False))
        return self._builder(name).build("nothing", None, calls)

    def allows(self, grammar, text):
        return accepts(self.vocabulary, grammar.text, self.tokenizer.encode(text, False).ids)

    def texts(self, grammar, count):
        walks = (
            wander(self.tokenizer, self.vocabulary, grammar.text, random.Random(i)) for i in range(count)
        )
        return filter(None, walks)

    def _builder(self, name):
        return GrammarBuilder(choose_format("", name), self.tokenizer.added_token)


@pytest.fixture(scope="module")
def grammars(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("bytes"))
    return Bytes((folder / "tokenizer.json").read_text())


def validator_for(schema):
    r"""Python's own regular expressions lack \p{...}, which zod uses."""

    def pattern(validator, expression, value, _):
        if isinstance(value, str) and not regex.search(expression, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {expression!r}")

    kind = jsonschema.validators.extend(jsonschema.validators.validator_for(schema), {"pattern": pattern})
    # Not `time`, which without a further package jsonschema checks by draft 3.
    return kind(schema, format_checker=jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"]))


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_is_accepted_and_only_strict_refuses_what_is_not_enforced(grammars, every):
    for name in SCHEMAS if every else UNENFORCED | WRONG:
        schema, value = SCHEMAS[name]
        text = json.dumps({"v": value}, ensure_ascii=False)
        assert validator_for(schema).is_valid({"v": value}), name
        assert grammars.allows(grammars.reply(schema, strict=False), text), name
        if name in UNENFORCED:
            with pytest.raises(RequestError, match=f"`{UNENFORCED[name]}`"):
                grammars.reply(schema, strict=True)
        else:
            assert grammars.allows(grammars.reply(schema, strict=True), text), name


@pytest.mark.slow
@pytest.mark.parametrize("syntax", [None, "qwen_xml", "hermes"])
def test_whatever_is_allowed_under_strict_is_valid(grammars, syntax):
    checked = 0
    for name in sorted(SCHEMAS.keys() - UNENFORCED):
        schema, _ = SCHEMAS[name]
        grammar = grammars.call(syntax, schema, True) if syntax else grammars.reply(schema, True)
        for text in grammars.texts(grammar, 3):
            if syntax:
                ((_, text, whole),) = parse(syntax, [text], schemas={"f": schema}, enforced=grammar.enforced)
                assert whole, (name, text)
            assert validator_for(schema).is_valid(json.loads(text)), (name, text)
            checked += 1
    assert checked > 2 * len(SCHEMAS)


WRONG = {
    "zod 3: word_boundary": ["concat", "cats"],
    "zod 3: lookahead": ["abcd", "1234", "a1"],
    "zod 3: base64": ["a", "a b="],
    "zod 3: record_enum": [{"c": 1}, {"a": "1"}],
    "zod 3: record_min": [{"": 1}],
    "zod 3: never_optional": [{"a": 1}],
    "zod 3: undefined_union": [[1]],
    "zod 3: set": [[1]],
    "zod 4: startsWith": ["1id_"],
    "zod 4: duration": ["P", "P1W2D"],
    "zod 4: record": [{"a": "1"}],
    "zod 4: record_enum": [{"a": 1}],
    "zod 4: record_regex": [{"y_a": 1}],
    "zod 4: record_uuid": [{"a": 1}],
    "pydantic: UUID4": [ID.replace("-4", "-1"), "a"],
    "pydantic: Fraction": ["1/0"],
    "pydantic: IPvAnyAddress": ["10.0.0"],
    "pydantic: set of an Enum": [["red", "red"], ["green"]],
    "pydantic: dict by an Enum": [{"green": 1}],
    "pydantic: dict by length": [{"abcd": 1}],
    "pydantic: keywords as names": [{"enum": "a", "const": {"kind": "dog"}}, {"enum": 1, "const": {}}],
}


def test_what_can_be_enforced_is_even_without_strict(grammars):
    for name, values in WRONG.items():
        grammar = grammars.reply(SCHEMAS[name][0], strict=False)
        assert not [value for value in values if grammars.allows(grammar, json.dumps({"v": value}))], name


@pytest.mark.parametrize(
    ("schema", "keyword", "good", "bad"),
    [
        ({"type": "string", "pattern": r"^(?!a)\w+$"}, "pattern", "ab", "a b"),
        ({"type": "string", "pattern": r"^(a)\1$", "maxLength": 2}, "pattern", "ab", "abc"),
        ({"type": "string", "format": "uri-reference", "pattern": "^a"}, "format", "a b", "b"),
        ({"type": "array", "contains": {"const": 1}}, "contains", [], 1),
        ({"type": "integer", "not": {"const": 1}, "if": {}}, "if", 1, "a"),
        ({"type": "object", "properties": {"a": {}, "b": {}}, "maxProperties": 1}, "maxProperties", {}, 1),
        (
            {"type": "object", "patternProperties": {"a": {}, "b": {}}, "additionalProperties": False},
            "patternProperties",
            {"ab": 1},
            1,
        ),
    ],
)
def test_the_rest_of_a_schema_holds_and_the_log_names_what_does_not(
    grammars, caplog, schema, keyword, good, bad
):
    note_unenforced.cache_clear()
    with caplog.at_level(logging.WARNING):
        grammar = grammars.reply(schema, strict=False)
    assert [grammars.allows(grammar, json.dumps(value)) for value in (good, bad)] == [True, False]
    assert keyword in caplog.text
    with pytest.raises(RequestError, match=keyword):
        grammars.reply(schema, strict=True)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"type": "DICT", "properties": {"a": {"type": "float"}}}, {"a": 1.5}, {"a": "b"}),
        ({"type": "array", "uniqueItems": False, "default": [{"n": 1e30}]}, [1, 1], 1),
        ({"type": "string", "pattern": r"^\<a\>"}, "<a>", "a"),
        ({"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@b$"}, "a.a@b", "a..a@b"),
    ],
)
def test_other_writers_spellings_are_enforced_in_full(grammars, schema, good, bad):
    grammar = grammars.reply(schema, strict=True)
    assert [grammars.allows(grammar, json.dumps(value)) for value in (good, bad)] == [True, False]


def test_a_restated_pattern_is_the_same_if_it_is_complete_and_wider_if_not():
    rng, verdicts = random.Random(0), []
    parts = [r"\b", "^", "$", "a", "b+", " ", "|", "[ab(]", "(?=a)", "(?=.*b)", "(?!b)", "(a|b )", ".*", "a?"]
    texts = ["".join(rng.choices("ab ", k=size)) for size in range(6) for _ in range(12)]
    for _ in range(200):
        pattern = "".join([rng.choice(["", "^", r"\b"]), *rng.choices(parts, k=2), rng.choice(["", r"\b"])])
        patterns, complete = restate(pattern)
        verdicts.append(complete and patterns != [pattern])
        for text in texts:
            before, after = regex.search(pattern, text), all(regex.search(each, text) for each in patterns)
            assert after == bool(before) if complete else after or not before, (pattern, text)
    assert sum(verdicts) > 10


@pytest.mark.parametrize("name", ["enum", "const", "properties", "$defs", "default", "title", "format", "id"])
def test_a_property_named_like_a_keyword_is_a_property(grammars, name):
    # The description alone is past the limit on a grammar's size.
    inner = {"type": "string", "format": "uuid4", "description": "a" * 300_000}
    schema = {"properties": {name: {"$ref": "#/$defs/enum"}}, "required": [name], "$defs": {"enum": inner}}
    schema = holding(schema | {"$defs": {}}) | {"$defs": schema["$defs"], "additionalProperties": False}
    reply, call = grammars.reply(schema, True), grammars.call("qwen_xml", schema, True)
    for value, verdict in ({name: ID}, True), ({name: "a"}, False), ({}, False):
        assert grammars.allows(reply, json.dumps({"a": value})) == verdict
        assert grammars.allows(call, xml_call("f", a=json.dumps(value))) == verdict


def test_in_each_dialect_a_forced_call_is_held_to_such_a_schema(agent, ask, way, allowed):
    properties = {
        "path": {"type": "string", "format": "path"},
        "tags": {"type": "array", "uniqueItems": True},
    }
    schema = {"type": "object", "properties": properties, "required": ["path", "tags"]}
    agent.say(good := xml_call("f", path='"a"', tags=[1]))
    answer = ask(HELLO, [function("f", schema)], choice="f", thinking=False)
    assert answer.calls == [("f", {"path": '"a"', "tags": [1]})]
    assert allowed(good, xml_call("f", path="a", tags=1), xml_call("f", path="a")) == [good]
    with pytest.raises(REFUSAL, match="`uniqueItems`"):
        ask(**strict_format(way.dialect, schema))


def test_the_log_is_silent_on_a_schema_that_is_enforced_in_full(ask, caplog):
    note_unenforced.cache_clear()
    ask(HELLO, [function("f", SCHEMAS["pydantic: tagged union"][0])], choice="f")
    assert "enforced" not in caplog.text


def test_a_reply_takes_such_a_schema_unless_it_is_strict(agent, clients, allowed):
    schema, value = SCHEMAS["pydantic: set"]
    for dialect in "chat", "responses":
        clients.http.post(PATHS[dialect], json=body_for(dialect, schema=schema)).raise_for_status()
        assert allowed(good := json.dumps({"v": value}), '{"v": [1]}') == [good]
