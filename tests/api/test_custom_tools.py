"""Chat's `custom` tools, which take free text."""

import json

import pytest
from openai.types.chat import ChatCompletion

from testkit.small_models.trained_conversations import tool
from tests.api import test_grammars
from tests.api.dialects import HELLO, PATHS, xml_call

allowed, vocabulary = test_grammars.allowed, test_grammars.vocabulary

CODE = 'print("é")\n\tdone = {1}'
RUN = {"type": "custom", "custom": {"name": "run", "description": "Runs Python.", "format": {"type": "text"}}}
TOOLS = [RUN, tool("stat", "", path="string")]
CALLS = [xml_call("run", input=CODE), xml_call("stat", path="a")]
NAMED = {"type": "custom", "custom": {"name": "run"}}


def with_grammar(syntax, definition):
    grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": "run", "format": grammar}}


@pytest.fixture
def chat(agent, clients):
    return lambda **fields: clients.openai.chat.completions.create(model="any", messages=HELLO, **fields)


def test_its_call_comes_back_in_its_own_shape(agent, chat):
    agent.say("</think>" + "\n".join(CALLS))
    (choice,) = ChatCompletion.model_validate(chat(tools=TOOLS).to_dict()).choices
    custom, plain = choice.message.tool_calls
    assert (custom.type, custom.custom.name, custom.custom.input) == ("custom", "run", CODE)
    assert (plain.function.name, choice.finish_reason) == ("stat", "tool_calls")
    assert "Runs Python." in agent.prompt()


def test_a_stream_sends_it_once_whole(agent, chat):
    def deltas(**fields):
        chunks = chat(tools=TOOLS, stream=True, **fields)
        return [call.to_dict() for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]

    agent.say("</think>" + "\n".join(CALLS))
    first, *rest = deltas()
    assert first == {
        "index": 0,
        "id": first["id"],
        "type": "custom",
        "custom": {"name": "run", "input": CODE},
    }
    assert json.loads("".join(delta["function"]["arguments"] for delta in rest)) == {"path": "a"}
    assert deltas(max_tokens=20) == []


@pytest.mark.parametrize(
    "choice", [NAMED, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}]
)
def test_it_can_be_chosen(chat, allowed, choice):
    chat(tools=TOOLS, tool_choice=choice)
    assert allowed(*CALLS, "No.") == CALLS[:1]


def test_a_regular_expression_is_enforced_and_a_lark_grammar_is_shown(agent, chat, allowed):
    agent.say("</think>" + (good := xml_call("run", input='"12"')))
    (call,) = chat(tools=[with_grammar("regex", r"\d+")]).choices[0].message.tool_calls
    assert call.custom.input == "12" and allowed(good, xml_call("run", input='"1a"')) == [good]
    chat(tools=[with_grammar("lark", "start: NUMBER")])
    assert "start: NUMBER" in agent.prompt()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "custom"}]}, "needs the field `custom`"),
        ({"tools": [{"type": "function"}]}, "needs the field `function`"),
        ({"tools": TOOLS, "tool_choice": {"type": "custom"}}, "needs the field `custom`"),
        ({"tools": [with_grammar("regex", "(")]}, "cannot be enforced"),
    ],
)
def test_a_faulty_one_is_refused(agent, clients, fields, cause):
    response = clients.http.post(PATHS["chat"], json={"messages": HELLO} | fields)
    assert response.status_code == 400 and cause in response.text
