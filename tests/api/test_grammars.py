"""The grammars that go to the ranks, run in llguidance as a rank runs them."""

import json
import random
from functools import cache, reduce

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from candelabra.api.prompt.conversation import past_call
from candelabra.api.prompt.tokenizer import Tokenizer
from candelabra.api.reply.calls.choose import syntax_for
from candelabra.api.reply.format import choose_format
from candelabra.api.reply.grammar_builder import AllowedCalls, GrammarBuilder, Shape
from candelabra.api.tools import ToolChoice, function_tool
from testkit.small_models.folders import agent_tokenizer
from testkit.small_models.small import write_tokenizer
from testkit.small_models.trained_conversations import tool
from tests.api.dialects import HELLO, PATHS, REFUSAL, body_for, function, xml_call
from tests.api.fake import EOS
from tests.api.test_parsers import FORMATS, parse

KM = {"type": "object", "properties": {"km": {"type": "integer"}}, "required": ["km"]}
TOOLS = [tool("stat", "", path="string"), tool("count", "", n="integer")]
STAT, COUNT, BAD_COUNT = xml_call("stat", path="a"), xml_call("count", n=4), xml_call("count", n="four")


@pytest.fixture(scope="module")
@cache  # several modules use it
def vocabulary():
    return LLTokenizer(agent_tokenizer(), eos_token=EOS)


def accepts(vocabulary, grammar, tokens):
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.fixture
def allowed(agent, vocabulary):
    """Which of some texts the last request's grammar allows."""

    def allowed(*texts):
        grammar = agent.engine.requests[-1].sampling.constraint.grammar
        return [text for text in texts if accepts(vocabulary, grammar, agent.tokens(text))]

    return allowed


def test_a_schema_applies_once_the_reasoning_ends(agent, ask, allowed):
    agent.say('Add.\n</think>\n\n{"km": 7}')
    answer = ask(schema=KM)
    constraint = agent.engine.requests[0].sampling.constraint
    assert (answer.reasoning, answer.text) == ("Add.", '{"km": 7}')
    assert (constraint.reasoning_end, constraint.stop_tokens) == (agent.tokenizer.find("</think>"), (EOS,))
    good = ['\n\n{"km": 7}', '{\n  "km":7\n}']
    assert allowed(*good, '{"km": "7"}', "{}", "\n" * 9 + '{"km": 7}', "{" + " " * 99 + '"km": 7}') == good

    ask(schema=KM, thinking=False)
    assert agent.engine.requests[1].sampling.constraint.reasoning_end is None
    assert allowed('{"km": 7}', '\n\n{"km": 7}') == ['{"km": 7}']


@pytest.mark.parametrize("schema", [{"type": "thing"}, {"$ref": "#/absent"}, {"enum": []}])
def test_a_schema_that_cannot_be_enforced_is_refused_at_once(agent, ask, schema):
    with pytest.raises(REFUSAL, match="cannot be enforced"):
        ask(schema=schema)
    with pytest.raises(REFUSAL, match=r"tool .?'f.?' cannot be enforced"):
        ask(HELLO, [function("f", {"properties": {"a": schema}, "required": ["a"]}, strict=True)])
    assert not agent.engine.requests


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": [1]}', "[1]"),
        ({"structured_outputs": {"json_object": True}}, "{}", "1"),
        ({"structured_outputs": {"json": json.dumps(KM)}}, '{"km": 1}', "{}"),
        ({"structured_outputs": {"regex": r'^\d+/"é\n$'}}, '12/"é\n', '١٢/"é\n'),
        ({"structured_outputs": {"choice": ['a "b"', "🦩"]}}, "🦩", "a"),
        ({"guided_json": KM}, '{"km": 1}', "{}"),
        ({"guided_regex": "a|bc"}, "bc", "ac"),
        ({"guided_choice": ["yes", "no"], "ignore_eos": True}, "no", "yesno"),
    ],
)
def test_each_kind_of_structured_output(agent, clients, allowed, fields, good, bad):
    for path in "/v1/completions", PATHS["chat"]:
        assert clients.http.post(path, json={"prompt": "a", "messages": HELLO} | fields).status_code == 200
        assert allowed(good, bad) == [good]
        assert agent.engine.requests[-1].stop_tokens == {EOS}


@pytest.mark.parametrize(
    ("options", "good"),
    [
        ({"choice": "required"}, [STAT, COUNT, f"{STAT}\n{COUNT}"]),
        ({"choice": "required", "parallel": False}, [STAT, COUNT]),
        ({"choice": "count"}, [COUNT]),
        ({"schema": KM}, [STAT, COUNT, f"{STAT}\n{COUNT}", BAD_COUNT, '{"km": 1}']),
    ],
)
def test_a_tool_choice_is_enforced(ask, allowed, options, good):
    ask(HELLO, TOOLS, **options)
    assert (
        allowed(STAT, COUNT, f"{STAT}\n{COUNT}", BAD_COUNT, xml_call("other"), '{"km": 1}', "No.", "") == good
    )


def test_a_strict_tool_leaves_text_and_other_tools_free(agent, ask, allowed, vocabulary):
    ask(HELLO, TOOLS)
    assert agent.engine.requests[0].sampling.constraint is None
    ask(HELLO, [TOOLS[0], function("count", TOOLS[1]["function"]["parameters"], strict=True)])
    good = ["\n\nNo.", f"\n\nWell.\n\n{COUNT}", xml_call("stat", odd="1")]
    assert allowed(*good, BAD_COUNT, xml_call("count")) == good
    grammar = agent.engine.requests[1].sampling.constraint.grammar
    assert not accepts(vocabulary, grammar, agent.one_byte_a_token(BAD_COUNT))


@pytest.mark.parametrize(
    ("nesting", "links", "status"), [(0, 330, 200), (50, 18, 200), (0, 4000, 400), (50, 99, 400)]
)
def test_a_chain_of_references_cannot_overflow_the_stack(agent, clients, nesting, links, status):
    def link(number):
        return reduce(lambda inner, _: {"items": inner}, range(nesting), {"$ref": f"#/$defs/{number + 1}"})

    schema = {"$ref": "#/$defs/0", "$defs": {str(i): link(i) for i in range(links)} | {str(links): {}}}
    assert clients.http.post(PATHS["chat"], json=body_for("chat", schema=schema)).status_code == status


@pytest.mark.parametrize(
    ("number", "status"),
    [
        ({"enum": ["a", -(2**63)]}, 400),
        ({"const": {"minimum": [1 - 2**63]}}, 400),
        ({"type": "integer", "allOf": [{"minimum": -1e30}, {"maximum": -(2**63)}]}, 400),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1, "default": 2**63 - 1}, 200),
        (
            {"properties": {name: {"type": "integer", "maximum": 2**63 - 1} for name in ("enum", "const")}},
            200,
        ),
        ({"properties": {"properties": {"enum": [-(2**63)]}}}, 400),
    ],
)
def test_numbers_at_the_ends_of_int64_cannot_overflow_the_stack(agent, clients, number, status):
    schema = {"properties": {"n": number}}
    for options in {"schema": schema}, {"tools": [function("f", schema, strict=True)]}:
        assert clients.http.post(PATHS["chat"], json=body_for("chat", **options)).status_code == status


def test_a_call_in_the_reasoning_cannot_get_around_a_grammar(agent, ask):
    agent.say(f"{BAD_COUNT}\n</think>")
    assert ask(HELLO, TOOLS, choice="required").calls == []


def test_a_forced_call_to_a_lax_tool_survives_its_schema(ask, allowed):
    ask(HELLO, [function("stat", {"properties": {"path": {"type": "odd"}}})], choice="required")
    assert allowed(STAT, "No.") == [STAT]


def test_allowed_tools(agent, clients, allowed):
    chat = {"allowed_tools": {"mode": "auto", "tools": [{"type": "function", "function": {"name": "count"}}]}}
    responses = {"mode": "auto", "tools": [{"type": "function", "name": "count"}]}
    for dialect, choice in ("chat", chat), ("responses", responses):
        body = body_for(dialect, HELLO, TOOLS, tool_choice={"type": "allowed_tools"} | choice)
        clients.http.post(PATHS[dialect], json=body).raise_for_status()
        assert allowed(STAT, COUNT, "No.") == [COUNT, "No."] and '"stat"' in agent.prompt()


def test_a_thinking_budget(agent, ask):
    for options in {"budget": 5}, {"budget": 50, "limit": 50}, {"budget": 5, "thinking": False}:
        ask(**options)
    bounded, *free = (request.sampling.constraint for request in agent.engine.requests)
    assert (bounded.grammar, bounded.reasoning_budget, free) == (None, 5, [None, None])
    assert bounded.reasoning_end == agent.tokenizer.find("</think>")


@pytest.mark.parametrize(("effort", "budget"), [("low", 2048), ("high", None)])
def test_effort_becomes_a_budget(agent, clients, way, effort, budget):
    fields = {
        "reasoning_effort": effort,
        "reasoning": {"effort": effort},
        "output_config": {"effort": effort},
    }
    clients.ask(way, **fields)
    assert getattr(agent.engine.requests[0].sampling.constraint, "reasoning_budget", None) == budget


SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Any."},
        "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
        "mode": {"enum": ["1", "a b", None]},
        "dry": {"type": ["boolean", "null"]},
        "n": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 99}, {"type": "null"}]},
        "box": {"$ref": "#/$defs/Box"},
    },
    "required": ["zip", "n", "box"],
    "additionalProperties": False,
    "$defs": {"Box": {"type": "array", "items": {"$ref": "#/properties/mode"}, "maxItems": 2}},
}


@pytest.fixture(scope="module", params=["tags as tokens", "tags as text"])
def letters(request, tmp_path_factory):
    """A vocabulary of single bytes, in which a random walk through a grammar is quick."""
    write_tokenizer(folder := tmp_path_factory.mktemp("letters"))
    source = json.loads((folder / "tokenizer.json").read_text())
    tags = ["<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
    for added, tag in zip(
        source["added_tokens"][5:], tags * (request.param == "tags as tokens"), strict=False
    ):
        added |= {"content": tag, "special": "|" in tag or "[" in tag}
    return Tokenizer(json.dumps(source)), LLTokenizer(json.dumps(source), eos_token=256)


def wander(tokenizer, vocabulary, grammar, rng):
    """A random text of the grammar. Now and then it tries to close a value, which chance never would."""
    matcher, tokens = LLMatcher(vocabulary, grammar, log_level=0), []
    closers = [tokenizer.encode(text, False).ids for text in ("\n</parameter>", '"', "}")]
    while not (matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.7)):
        step = rng.choice(closers)
        if rng.random() < 0.7 or matcher.validate_tokens(step) < len(step):
            step = [rng.choice([t for t, on in enumerate(matcher.compute_logit_bias()) if on and t != 256])]
        assert matcher.consume_tokens(step), matcher.get_error()
        tokens += step
    return b"".join(map(tokenizer.piece, tokens)).decode()


@pytest.mark.parametrize(
    ("name", "template"), [(name, "") for name in FORMATS] + [("mistral", "[CALL_ID][ARGS]")]
)
def test_whatever_a_grammar_allows_is_read_as_valid_calls(letters, name, template):
    calls = AllowedCalls([function_tool("f", "", SCHEMA, True)], ToolChoice("required"))
    grammar = GrammarBuilder(choose_format(template, name), letters[0].added_token).build(
        "nothing", None, calls
    )
    for seed in range(12):
        text = wander(*letters, grammar.text, random.Random(seed))
        calls = parse(name, [text], schemas={"f": SCHEMA}, enforced=grammar.enforced)
        assert calls, text
        for called, arguments, whole in calls:
            assert (called, whole) == ("f", True), text
            jsonschema.validate(json.loads(arguments), SCHEMA)


@pytest.mark.parametrize("name", FORMATS)
def test_strict_calls_in_each_syntax_after_any_kind_of_reasoning(letters, name):
    (tokenizer, vocabulary), syntax = letters, syntax_for(name, "")
    calls = AllowedCalls([function_tool("f", "", KM, True)], ToolChoice())
    good, bad = (syntax.write([past_call("", "f", {"km": km})]) for km in (1, "x"))
    leads = {"gap": "\n\n", "reasoning": "Hm.</think>\n\n", "optional reasoning": "<think>Hm.</think>\n"}
    for lead, before in [("nothing", ""), ("optional reasoning", ""), *leads.items()]:
        grammar = GrammarBuilder(choose_format("", name), tokenizer.added_token).build(lead, None, calls).text
        verdicts = [
            accepts(vocabulary, grammar, tokenizer.encode(before + t, False).ids) for t in (good, "No.", bad)
        ]
        assert verdicts == [True, True, False], lead


def test_reasoning_whose_end_is_no_token_is_part_of_the_grammar(server, vocabulary):
    builder = GrammarBuilder(choose_format("", None), server.tokenizer.added_token)
    grammar = builder.build("reasoning", Shape("choice", ["yes"], ""), None).text
    verdicts = [accepts(vocabulary, grammar, server.tokens(text)) for text in ("Hm.\n</think>\n\nyes", "yes")]
    assert verdicts == [True, False]
