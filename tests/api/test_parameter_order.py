"""A call under a grammar chooses its own order of parameters."""

from itertools import permutations, product

import pytest

from candelabra.api.prompt.conversation import past_call
from candelabra.api.reply.calls.choose import syntax_for
from tests.api import test_generated_schemas, test_grammars
from tests.api.dialects import HELLO, function, xml_call
from tests.api.test_parsers import FORMATS, gist, parse

allowed, vocabulary = test_grammars.allowed, test_grammars.vocabulary
grammars = test_generated_schemas.grammars

INTEGER = {"type": "integer"}
READ = {
    "type": "object",
    "properties": {"start": {"$ref": "#/$defs/line"}, "path": {"type": "string"}, "limit": INTEGER},
    "required": ["path"],
    "$defs": {"line": INTEGER},
}
VALUES = {"start": 1, "path": "a", "limit": 2}


def written(name, arguments):
    return syntax_for(name, "").write([past_call("", "f", arguments)])


@pytest.mark.parametrize(("name", "strict"), list(product(FORMATS, [False, True])))
def test_any_order_of_any_parameters_that_include_the_required(grammars, name, strict):
    grammar = grammars.call(name, READ, strict)
    for keys in (keys for count in range(4) for keys in permutations(VALUES, count)):
        text = written(name, arguments := {key: VALUES[key] for key in keys})
        assert grammars.allows(grammar, text) == ("path" in keys), text
        assert gist(parse(name, [text], schemas={"f": READ}, enforced=grammar.enforced)) == [("f", arguments)]
    twice = written(name, {"limit": 1, "path": "a", "start": 2}).replace("start", "limit")
    wrong = [twice, written(name, {"path": "a", "start": "b"}), written(name, {"path": "a", "other": 1})]
    assert not [text for text in wrong if grammars.allows(grammar, text)]


def test_in_each_dialect(agent, ask, allowed):
    agent.say(call := xml_call("f", path="a", limit=2, start=1))
    assert ask(HELLO, [function("f", READ)], choice="f", thinking=False).calls == [("f", VALUES)]
    assert allowed(call, xml_call("f", limit=2, start=1)) == [call]


def test_unlisted_keys_may_come_anywhere_if_the_schema_asks_for_them(grammars):
    grammar = grammars.call("hermes", READ | {"additionalProperties": {"type": "boolean"}}, True)
    texts = [
        written("hermes", {"a": True, "limit": 1, "b": False, "path": "a"}),
        written("hermes", {"a": 1, "path": "a"}),
        written("hermes", {"path": "a", "limit": True}),
        written("hermes", {"path": "a", "limit": True}).replace("limit", r"\u006cimit"),
    ]
    assert [text for text in texts if grammars.allows(grammar, text)] == texts[:1]
    counted = grammars.call(
        "hermes", READ | {"required": [*VALUES], "additionalProperties": True, "maxProperties": 3}, True
    )
    assert [grammars.allows(counted, written("hermes", VALUES | more)) for more in ({}, {"a": 1})] == [
        True,
        False,
    ]


@pytest.mark.parametrize("name", ["qwen_xml", "hermes"])
@pytest.mark.parametrize(("count", "is_free"), [(64, True), (65, False)])
def test_past_64_parameters_the_schemas_order_holds(grammars, name, count, is_free):
    arguments = {f"k{number}": number for number in range(count)}
    schema = {"properties": dict.fromkeys(arguments, INTEGER), "required": list(arguments)}
    grammar = grammars.call(name, schema, True)
    assert grammars.allows(grammar, written(name, arguments))
    assert grammars.allows(grammar, written(name, dict(reversed(arguments.items())))) == is_free
    assert not grammars.allows(grammar, written(name, dict(list(arguments.items())[:-1])))


def test_a_schema_that_is_too_large_for_a_free_order_is_still_enforced(grammars):
    shared = {"enum": ["a" * 50_000, "b"]}
    schema = {
        "properties": {key: {"$ref": "#/$defs/shared"} for key in "uvwxyz"},
        "$defs": {"shared": shared},
    }
    grammar = grammars.call("hermes", schema, True)
    assert [grammars.allows(grammar, written("hermes", {"u": value})) for value in "bc"] == [True, False]
