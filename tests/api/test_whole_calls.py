"""A call that is not whole never reaches a client as one to run."""

import json
import random

import anthropic
import pytest

from candelabra.api.prompt.conversation import past_call
from candelabra.api.reply.calls.choose import syntax_for
from candelabra.api.reply.format import choose_format
from candelabra.api.reply.parser import ParserRules, ReplyParser
from candelabra.api.reply.parsing.call_gate import CallGate
from candelabra.api.reply.parsing.pieces import blocks
from testkit.small_models.trained_conversations import tool
from tests.api.dialects import HELLO, Clients, body_for, parsed, xml_call
from tests.api.fake import EOS, HANG, serve_agent
from tests.api.test_parsers import FORMATS
from tests.api.test_text import cut

WRITE = tool("write", "", path="string", content="string")
ARGUMENTS = {"path": "notes.txt", "content": "one two three"}
WHOLE = xml_call("write", **ARGUMENTS)
HALF = WHOLE.partition(" three")[0]


def check(answer, way, whole=0, finish="length"):
    """A chat stream has already named the last call, so it leaves its arguments as broken JSON."""
    begun = [[("write", None)]] if way == ("chat", True) else []
    assert answer.calls[:whole] == [("write", ARGUMENTS)] * whole
    assert answer.calls[whole:] in ([], *begun)
    assert (answer.finish, answer.text) == (finish, "")


@pytest.mark.parametrize(
    ("output", "whole"),
    [
        pytest.param(f"</think>{HALF}", 0, id="in a value"),
        pytest.param("</think>" + WHOLE.partition("<parameter=content>")[0], 0, id="between values"),
        pytest.param(f"Hm.\n{HALF}", 0, id="in the reasoning"),
        pytest.param(f"</think>{WHOLE}\n{HALF}", 1, id="after a whole call"),
    ],
)
def test_the_model_ends_its_turn_inside_a_call(agent, ask, way, output, whole):
    agent.say(output)
    check(ask(HELLO, [WRITE]), way, whole)


def test_a_stop_string_falls_inside_a_call(agent, ask, way):
    agent.say(f"</think>{WHOLE}")
    check(ask(HELLO, [WRITE], stop=" two"), way, finish="stop" if way.dialect == "messages" else "length")


@pytest.fixture(scope="module")
def hermes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hermes")
    with serve_agent(folder, tool_format="hermes") as server, Clients(server.url) as clients:
        yield server, clients


BROKEN = [
    '"arguments": {"path": "notes.txt", "content": "one" "two"}}',
    '"arguments": {"path": "notes.txt", "content": }}',
    '"arguments": {"path": "notes.txt", "content": ["one"}}',
    '"arguments": {"path": "notes.txt", ',
    '"arguments": {"path": "notes.txt"}, "content": "one"}',
    '"arguments": ["notes.txt", "one"]}',
    r'"arguments": "{\"path\": \"notes.txt\", \"cont"}',
    '"arguments": }',
]


def test_broken_json_ends_the_reply(hermes, way):
    server, clients = hermes
    whole = syntax_for("hermes", "").write([past_call("", "write", ARGUMENTS)])
    for rest in BROKEN:
        server.say(
            f'</think>{whole}\n<tool_call>\n{{"name": "write", {rest}\n</tool_call>\n{whole}', end=HANG
        )
        check(clients.ask(way, HELLO, [WRITE]), way, whole=1)


@pytest.mark.parametrize("eager", [(), ("write",)])
@pytest.mark.parametrize("name", FORMATS)
def test_in_every_syntax_and_wherever_the_text_ends(name, eager):
    syntax, rng, broken = syntax_for(name, ""), random.Random(0), 0
    written = syntax.write([past_call("", "write", ARGUMENTS)] * 2)
    for end in range(len(written) + 1):
        parser = ReplyParser(
            ParserRules(format=choose_format("", name), schemas={"write": WRITE["function"]["parameters"]})
        )
        gate, parts, pieces = CallGate(eager, {}), cut(written[:end], rng), []
        for number, part in enumerate(parts, 1):
            last = number == len(parts)
            pieces += gate.feed(parser.feed(part, last, cut=last and end % 2 == 0), last)
        for block in blocks(piece for piece in pieces if piece.call):
            assert parsed(block.text) == (None if block.call is gate.broken else ARGUMENTS), written[:end]
            assert eager or block.call is not gate.broken
        broken += gate.broken is not None
    assert broken > 80 and len(blocks(pieces)) == 2 and not gate.broken


def test_anthropics_tool_runner_runs_only_the_whole_call_and_keeps_its_history(agent, clients):
    written = []

    @anthropic.beta_tool
    def write(path: str, content: str = "") -> str:
        """Write a file."""
        written.append((path, content))
        return "ok"

    outputs = iter([f"</think>{WHOLE}", f"</think>{HALF}", "</think>Done."])
    agent.engine.script = lambda request: [*agent.tokens(next(outputs)), EOS]
    request = {"model": "any", "max_tokens": 99, "messages": HELLO, "tools": [write], "stream": True}
    clients.anthropic.beta.messages.tool_runner(**request).until_done()
    assert written == [("notes.txt", "one two three")]
    # The runner first sends only the result, with a `thread` that should hold the rest.
    assert "Hello" in agent.prompt() and WHOLE in agent.prompt()


@pytest.mark.parametrize(
    ("option", "betas"),
    [({"eager_input_streaming": True}, []), ({}, ["other", "fine-grained-tool-streaming-2025-05-14"])],
)
def test_messages_streams_arguments_as_they_come_on_request(agent, clients, option, betas):
    agent.say(f"</think>{HALF}")
    tools = [{"name": "write", "input_schema": WRITE["function"]["parameters"], **option}]
    *events, ending, _ = clients.anthropic.beta.messages.create(
        model="any",
        max_tokens=99,
        messages=HELLO,
        tools=tools,
        betas=betas,
        thinking={"type": "adaptive"},
        stream=True,
    )
    assert (
        "".join(event.delta.partial_json for event in events[2:])
        == '{"path": "notes.txt", "content": "one two'
    )
    assert ending.delta.stop_reason == "max_tokens"


def test_a_shaped_answer_may_mention_a_call(agent, clients, way):
    text = json.dumps({"example": WHOLE.replace("\n", "")})
    agent.say(f"</think>{text}")
    shaped = {"guided_json": {"type": "object"}}
    answer = getattr(clients, way.dialect)(body_for(way.dialect, HELLO, [WRITE]) | shaped, way.stream)
    assert (answer.text, answer.calls) == (text, [])
    agent.say(f"</think>\n\n{WHOLE}")
    answer = getattr(clients, way.dialect)(body_for(way.dialect, HELLO, [WRITE]) | shaped, way.stream)
    assert answer.calls == [("write", ARGUMENTS)]


def test_a_shaped_answer_may_begin_like_reasoning(server, http):
    server.say("<think>a</think>b")
    reply = http.post(
        "/v1/chat/completions", json={"messages": HELLO, "guided_regex": ".*", "enable_thinking": False}
    )
    assert reply.json()["choices"][0]["message"]["content"] == "<think>a</think>b"
