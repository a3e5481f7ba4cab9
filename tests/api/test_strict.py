"""Under `strict`, whatever a grammar allows fits the schema. A schema of which that is not so is refused."""

import json
import random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher

from candelabra.api.grammar.one_of import Overlaps
from candelabra.api.reply.format import choose_format
from candelabra.api.reply.grammar_builder import AllowedCalls, GrammarBuilder, Shape
from candelabra.api.tools import ToolChoice, function_tool
from candelabra.errors import RequestError
from tests.api import test_grammars
from tests.api.dialects import HELLO, PATHS, REFUSAL, body_for, function, xml_call
from tests.api.test_grammars import KM, accepts
from tests.api.test_parsers import FORMATS, parse

allowed, letters, vocabulary = test_grammars.allowed, test_grammars.letters, test_grammars.vocabulary

DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))
INTEGER = {"type": "integer"}
OVERLAP = {"oneOf": [INTEGER | {"minimum": 0, "maximum": 5}, INTEGER | {"minimum": 3, "maximum": 9}]}


def strict_format(dialect, schema):
    """The fields that ask for a strict reply. In Messages, every schema is strict."""
    named = {"name": "s", "schema": schema, "strict": True}
    return {
        "chat": {"response_format": {"type": "json_schema", "json_schema": named}},
        "responses": {"text": {"format": {"type": "json_schema"} | named}},
        "messages": {"schema": schema},
    }[dialect]


def holding(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


REFUSED = [
    ("oneOf", holding(OVERLAP)),
    ("oneOf", holding({"oneOf": [{"type": "number"}, INTEGER]})),
    ("oneOf", holding(OVERLAP) | {"x-guidance": {"lenient": True, "coerce_one_of": True}}),
    ("uniqueItems", holding({"uniqueItems": True}) | {"x-guidance": {"lenient": True}}),
    ("dependentRequired", holding({"dependentRequired": {"a": ["b"]}}) | {"$schema": DRAFT_7}),
    ("prefixItems", holding({"prefixItems": [INTEGER]}) | {"$schema": DRAFT_7}),
    ("const", holding({"const": 1}) | {"$schema": DRAFT_4}),
    ("additionalItems", holding({"items": [{}], "allOf": [{}], "additionalItems": False})),
    ("minProperties", holding({"minProperties": 2})),
    ("enum", holding({"enum": [2**53 + 1]})),
    ("exclusiveMinimum", holding(INTEGER | {"exclusiveMinimum": 10**17})),
    ("pattern", holding({"properties": {"b": {"pattern": r"^a\x1b$"}}})),
    ("const", holding({"properties": {"b": {"const": "a\x1b"}}})),
    ("format", holding({"format": "unknown"})),
    ("oneOf", holding({"$ref": "#/elsewhere/0"}) | {"elsewhere": [OVERLAP]}),
    ("$ref", holding({"$id": "inner", "items": {"$ref": "#/$defs/b"}, "$defs": {"b": {}}})),
]


def test_a_keyword_that_would_not_be_enforced_is_named(agent, ask, way):
    for keyword, schema in REFUSED:
        for fields in strict_format(way.dialect, schema), {"tools": [function("f", schema, strict=True)]}:
            with pytest.raises(REFUSAL, match="cannot be enforced") as caught:
                ask(**fields)
            assert keyword in str(caught.value)
    assert not agent.engine.requests


def test_without_strict_such_a_schema_is_followed_as_far_as_it_can_be(agent, clients, allowed):
    schema = holding(OVERLAP)
    for dialect in "chat", "responses":
        clients.http.post(PATHS[dialect], json=body_for(dialect, schema=schema)).raise_for_status()
        assert allowed('{"a": 4}', '{"a": 10}') == ['{"a": 4}']
    for dialect, path in PATHS.items():
        body = body_for(dialect, HELLO, [function("f", schema)], choice="required")
        clients.http.post(path, json=body).raise_for_status()
        assert allowed(xml_call("f", a=4), xml_call("f", a=10)) == [xml_call("f", a=4)]


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]


class Fork(pydantic.BaseModel):
    kind: Literal["fork", "stem"]
    parts: "list[Annotated[Leaf | Fork, pydantic.Field(discriminator='kind')]]"


ENFORCED = [
    (Fork.model_json_schema(), '{"kind": "fork", "parts": [{"kind": "leaf"}]}', '{"kind": "leaf"}'),
    ({"oneOf": [INTEGER | {"maximum": 5}, INTEGER | {"exclusiveMinimum": 5}, {"type": "null"}]}, "5", "[]"),
    ({"oneOf": [{"const": f"c{number}", "title": "C"} for number in range(400)]}, '"c7"', '"c"'),
    ({"type": "string", "format": "date"}, '"2000-02-29"', '"2100-02-29"'),
    ({"type": "string", "format": "date-time"}, '"2023-02-28T10:00:59Z"', '"2023-02-29T10:00:00Z"'),
    ({"type": "string", "format": "time"}, '"10:00:59Z"', '"10:00:60Z"'),
    ({"type": "string", "format": "hostname"}, '"a.b"', f'"{"a." * 130}b"'),
    (holding({"pattern": r"^[^\x00-\x1f]$"}), '{"a": "b"}', r'{"a": "\n"}'),
    (holding(INTEGER), '{"a": 1, "b": "x"}', r'{"a": 1, "\u0061": "x"}'),
    (holding({"type": "string"}) | {"additionalProperties": False}, r'{"a": "\u001b"}', "{}"),
    (
        {"properties": {"not": {"default": {"if": 1}, "const": {"oneOf": 1}}}},
        '{"not": {"oneOf": 1}}',
        '{"not": 1}',
    ),
]


def test_what_can_be_enforced_is(agent, ask, way, allowed):
    for schema, good, bad in ENFORCED:
        ask(**strict_format(way.dialect, schema))
        assert allowed(good, bad) == [good]


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("minProperties", 1),
        ("maxProperties", 1),
        ("patternProperties", {"a": INTEGER}),
        ("enum", [{"a": 1}]),
        ("anyOf", [{"required": ["a"]}, {"required": ["b"]}]),
        ("type", "string"),
    ],
)
def test_xml_calls_refuse_a_keyword_about_all_the_arguments(ask, keyword, value):
    with pytest.raises(REFUSAL, match=f"`{keyword}`"):
        ask(HELLO, [function("f", {"properties": {"a": {}, "b": {}}, keyword: value}, strict=True)])


@pytest.mark.parametrize(
    ("schema", "good", "bad", "value"),
    [
        (holding({"type": "string", "enum": ["x", None]}), '"x"', "null", "x"),
        (holding({"type": ["string", "null"], "enum": ["None"]}), '"None"', "None", "None"),
        (holding({"type": ["string", "null"], "enum": ["x"]}), "x", "None", "x"),
        (holding({"type": "string", "maxLength": 2}), '"xy"', "xyz", "xy"),
        (holding({"type": "string"}) | {"allOf": [holding({"maxLength": 1})]}, '"x"', "xy", "x"),
        ({"required": ["a"], "additionalProperties": INTEGER}, "1", '"x"', 1),
    ],
)
def test_a_bare_parameter_is_held_to_all_that_applies_to_it(agent, ask, allowed, schema, good, bad, value):
    good, bad = (xml_call("f", a=text) for text in (good, bad))
    agent.say(good)
    assert ask(HELLO, [function("f", schema, strict=True)], thinking=False).calls == [("f", {"a": value})]
    assert allowed(good, bad) == [good]


@pytest.mark.parametrize(("name", "form"), [("llama", "{}"), ("granite", "[{}]")])
def test_text_cannot_pass_for_a_call_without_an_opener(letters, name, form):
    calls = AllowedCalls([function_tool("f", "", KM, True)], ToolChoice())
    builder = GrammarBuilder(choose_format("", name), letters[0].added_token)
    grammar = builder.build("nothing", None, calls).text

    def is_allowed(text):
        return accepts(letters[1], grammar, [letters[0].encode(letter, False).ids[0] for letter in text])

    rest = '"f", "parameters": {"km": "x"}}'
    texts = [form.format(start + rest) for start in ('{"type": "function", "name": ', r'{"n\u0061me": ')]
    for text in [*texts, "<think></think>" + form.format('{"name": ' + rest)]:
        assert parse(name, [text], schemas={"f": KM}, start="undecided")[-1][0] == "f"
        assert not is_allowed(text)
    assert is_allowed(form.format('{"type": "cat", "id": 1}'))


KEYS = ["a", "b", "c"]
VALUES = [None, True, 0, 1, 4, 2.5, "", "a", "ab", "null", "true", "1", "a\n</parameter>", [1], {"a": 1}]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]


def random_schema(rng, depth, kind=None):
    def inner():
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.5

    def several(kind=None):
        return [random_schema(rng, depth - 1, kind) for _ in range(rng.randint(1, 3))]

    def small():
        return rng.randint(0, 4)

    kind = kind or rng.choice(TYPES if depth > 0 else TYPES[:5])
    bounds = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], small)
    makers = {
        "string": {
            "minLength": small,
            "maxLength": small,
            "pattern": lambda: rng.choice(["^a", "b$", "^[0-9]+$", "^(a|null)$"]),
            "format": lambda: rng.choice(["date", "ipv4", "uuid", "email"]),
        },
        "integer": bounds | {"multipleOf": lambda: rng.randint(2, 3)},
        "number": bounds | {"multipleOf": lambda: 0.5},
        "array": {"items": inner, "prefixItems": several, "minItems": small, "maxItems": small},
        "object": {
            "required": lambda: rng.sample(KEYS, rng.randint(1, 2)),
            "additionalProperties": inner,
            "patternProperties": lambda: {"^a": inner()},
            "minProperties": small,
            "maxProperties": small,
        },
    }.get(kind, {})
    fields = {
        key: make() for key, make in makers.items() if rng.random() < (0.5 if key == "required" else 0.2)
    }
    if kind == "object" and rng.random() < 0.8:
        fields["properties"] = {key: inner() for key in rng.sample(KEYS, rng.randint(0, 3))}
    if rng.random() < 0.8:
        fields["type"] = kind if rng.random() < 0.7 else sorted({kind, rng.choice(TYPES)})
    if kind != "object" and rng.random() < 0.3:
        fields["enum"] = rng.sample(VALUES[6:13] + VALUES[:1] if kind == "string" else VALUES, 3)
    if depth > 0 and rng.random() < 0.3:
        fields[rng.choice(["allOf", "anyOf", "oneOf", "oneOf"])] = several(rng.choice([kind, None]))
    if depth > 0 and rng.random() < 0.05:
        fields["$ref"] = "#/$defs/part"
    return dict(rng.sample(list(fields.items()), len(fields)))


STEPS = [*map(json.dumps, KEYS), r'"\u0061"', '"', "}", "]", ",", "a", "4", "null", "true", "\n</parameter>"]


def wander(tokenizer, vocabulary, grammar, rng):
    """A random text of the grammar, made of short and telling pieces. None if it grows long or gets stuck."""
    matcher, tokens = LLMatcher(vocabulary, grammar, log_level=0), []
    steps = [tokenizer.encode(text, False).ids for text in STEPS]
    while not (matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.7)):
        if forced := matcher.compute_ff_tokens():
            step = forced
        else:
            fitting = [step for step in steps if matcher.validate_tokens(step) == len(step)]
            free = [[token] for token, on in enumerate(matcher.compute_logit_bias()) if on and token != 256]
            if not free or len(tokens) > 600:
                return None
            step = rng.choice(fitting if fitting and rng.random() < 0.7 else free)
        assert matcher.consume_tokens(step), matcher.get_error()
        tokens += step
    return b"".join(map(tokenizer.piece, tokens)).decode()


def check_random_schemas(letters, name, seeds):
    """`name` is that of a call syntax, or None for a reply."""
    checked = 0
    for seed in seeds:
        rng = random.Random(seed)
        schema = random_schema(rng, 2, name and "object") | {"$defs": {"part": random_schema(rng, 0)}}
        shape = None if name else Shape("schema", schema, "format", strict=True)
        calls = name and AllowedCalls(
            [function_tool("f", "", schema, True)], ToolChoice("required", None, False)
        )
        try:
            grammar = GrammarBuilder(choose_format("", name), letters[0].added_token).build(
                "nothing", shape, calls
            )
        except RequestError:
            continue
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for text in filter(None, (wander(*letters, grammar.text, rng) for _ in range(4))):
            value = text
            if name:
                ((called, value, whole),) = parse(
                    name, [text], schemas={"f": schema}, enforced=grammar.enforced
                )
                assert (called, whole, type(json.loads(value))) == ("f", True, dict), (seed, text)
            assert validator.is_valid(json.loads(value)), (seed, schema, text)
            checked += 1
    assert checked > len(seeds)  # so refusing everything does not pass


@pytest.mark.parametrize("name", [None, "qwen_xml"])
def test_whatever_is_allowed_fits_a_random_schema(letters, name):
    check_random_schemas(letters, name, range(40))


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, *FORMATS])
def test_whatever_is_allowed_fits_many_more_schemas(letters, name):
    check_random_schemas(letters, name, range(40, 80))


@pytest.mark.slow
def test_no_value_matches_two_options_that_are_held_to_exclude_each_other():
    values = (
        VALUES + [{key: value} for key in KEYS for value in VALUES] + [dict.fromkeys(KEYS, v) for v in VALUES]
    )
    verdicts = []
    for seed in range(300):
        rng = random.Random(seed)
        kind, definitions = rng.choice(TYPES), {"$defs": {"part": random_schema(rng, 0)}}
        options = [{"type": kind} | random_schema(rng, 2, kind) for _ in range(2)]
        schema = {"oneOf": options} | definitions
        verdicts.append(Overlaps(schema).possible_in(schema))
        both = jsonschema.Draft202012Validator({"allOf": options} | definitions)
        assert verdicts[-1] or not any(map(both.is_valid, values)), schema
    assert verdicts.count(False) > 30
