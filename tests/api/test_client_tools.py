"""The tools that a vendor defines and the client runs."""

import json
from typing import get_args

import openai
import pytest
from anthropic.types.beta import BetaMemoryTool20250818Command
from llguidance import LLTokenizer
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from testkit.small_models.folders import agent_tokenizer
from testkit.small_models.trained_conversations import user
from tests.api.dialects import HELLO, Way, check_response_events, xml_call
from tests.api.fake import EOS
from tests.api.test_grammars import accepts

DIFF = "@@\n-old\n+new"
CLICK = {"type": "click", "x": 3, "y": 4, "button": "left"}
OUTCOME = {"stdout": "OUT", "stderr": "ERR", "outcome": {"type": "exit", "exit_code": 7}}
FOUND = {"type": "function", "name": "found", "parameters": {"properties": {}}, "strict": False}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {}}}}

# The tool, the model's arguments, the call's item, the output's item, and what the model sees of that.
CASES = [
    (
        {"type": "shell", "environment": {"type": "local"}},
        {"commands": ["ls", "pwd"]},
        {
            "type": "shell_call",
            "action": {"commands": ["ls", "pwd"], "timeout_ms": None, "max_output_length": None},
        },
        {"type": "shell_call_output", "output": [OUTCOME, OUTCOME | {"outcome": {"type": "timeout"}}]},
        "OUT\n\nstderr: ERR\n\nExit code: 7\n\nOUT\n\nstderr: ERR\n\nTimed out.",
    ),
    (
        {"type": "local_shell"},
        {"command": ["ls", "-l"], "timeout_ms": 0},
        {
            "type": "local_shell_call",
            "action": {"type": "exec", "command": ["ls", "-l"], "env": {}, "timeout_ms": 0},
        },
        {"type": "local_shell_call_output", "output": "OUT"},
        "OUT",
    ),
    (
        {"type": "apply_patch"},
        {"type": "update_file", "path": "a", "diff": DIFF},
        {"type": "apply_patch_call", "operation": {"type": "update_file", "path": "a", "diff": DIFF}},
        {"type": "apply_patch_call_output", "status": "failed", "output": "no such line"},
        "Error: no such line",
    ),
    (
        {"type": "computer_use_preview", "display_width": 8, "display_height": 6, "environment": "linux"},
        CLICK,
        {"type": "computer_call", "action": CLICK},
        {"type": "computer_call_output", "output": "OUT"},
        "OUT",
    ),
    (
        {"type": "computer"},
        {"actions": [CLICK, {"type": "screenshot"}]},
        {"type": "computer_call", "actions": [CLICK, {"type": "screenshot"}]},
        {"type": "computer_call_output", "output": "OUT"},
        "OUT",
    ),
    (
        SEARCH,
        {"query": 5},
        {"type": "tool_search_call", "arguments": {"query": 5}, "execution": "client"},
        {"type": "tool_search_output", "tools": [FOUND]},
        "The tool found is available.",
    ),
]


def written(name, arguments):
    return xml_call(name, **{k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()})


def shown_tools(agent):
    listing = agent.prompt().partition("<|im_start|>tools\n")[2].partition("<|im_end|>")[0]
    return {tool["function"]["name"]: tool["function"] for tool in json.loads(listing)}


@pytest.fixture
def create(agent, clients):
    return lambda input="Hi", **fields: clients.openai.responses.create(model="any", input=input, **fields)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0]["type"])
def test_openais_tools_answer_in_their_own_items_and_are_read_back(agent, create, case, stream):
    tool, arguments, item, output, seen = case
    agent.say("</think>" + (call := written(tool["type"], arguments)))
    reply = create(tools=[tool], tool_choice="required", stream=stream)
    if stream:
        check = TypeAdapter(ResponseStreamEvent).validate_python
        check_response_events(events := [check(event.to_dict()) for event in reply])
        assert [e.item.type for e in events if e.type == "response.output_item.added"] == [item["type"]]
        reply = events[-1].response
    (made,) = Response.model_validate(reply.to_dict()).output
    assert made.to_dict().items() >= (item | {"status": "completed"}).items()
    assert shown_tools(agent)[tool["type"]]["parameters"]["properties"].keys() >= arguments.keys()

    result = output | {"call_id": made.call_id}
    for fields in (
        {"input": [user("Hi"), made.to_dict(), result]},
        {"input": [result], "previous_response_id": reply.id},
    ):
        create(tools=[tool], **fields)
        assert f"{call}<|im_end|>\n<|im_start|>tool\n{seen}<|im_end|>" in agent.prompt()


def test_a_screenshot_is_an_image(agent, create):
    shot = {"type": "computer_screenshot", "image_url": "data:image/png;base64,AAAA"}
    create([user("Hi"), {"type": "computer_call_output", "call_id": "1", "output": shot}])
    assert "tool\n[Not shown: images are not supported" in agent.prompt()


@pytest.mark.parametrize("arguments", [{"type": "create_file", "path": "a"}, {"type": "burn", "path": "a"}])
def test_a_call_that_its_item_cannot_hold_is_not_made(agent, create, arguments):
    agent.say("</think>" + written("apply_patch", arguments))
    reply = create(tools=[{"type": "apply_patch"}], tool_choice={"type": "apply_patch"})
    assert (reply.status, reply.output) == ("incomplete", [])


def test_a_grammar_keeps_the_model_to_what_the_items_can_hold(agent, create):
    digits = {
        "type": "custom",
        "name": "pin",
        "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]+"},
    }
    create(tools=[digits, *(tool for tool, *_ in CASES)])
    vocabulary = LLTokenizer(agent_tokenizer(), eos_token=EOS)
    grammar = agent.engine.requests[0].sampling.constraint.grammar
    good = [
        xml_call("pin", input='"12"'),
        *(written(tool["type"], arguments) for tool, arguments, *_ in CASES),
    ]
    bad = [xml_call("pin", input='"1a"'), xml_call("shell", commands="ls"), xml_call("apply_patch", path="a")]
    assert [text for text in good + bad if accepts(vocabulary, grammar, agent.tokens(text))] == good


def test_tools_that_an_item_adds_can_be_called(agent, create):
    agent.say("</think>" + xml_call("notes__found"))
    group = {"type": "namespace", "name": "notes", "description": "", "tools": [FOUND]}
    for kind in "tool_search_output", "additional_tools":
        reply = create([user("Hi"), {"type": kind, "tools": [group]}], tools=[SEARCH])
        assert (reply.output[0].namespace, reply.output[0].name) == ("notes", "found")
    with pytest.raises(openai.BadRequestError, match="notes__found"):
        create(previous_response_id=reply.id)
    assert create(previous_response_id=reply.id, tools=[group]).output[0].namespace == "notes"


def test_a_shell_in_a_vendors_container_is_left_out_and_local_skills_are_shown(agent, create):
    create(
        tools=[FOUND, {"type": "shell", "environment": {"type": "container_auto"}}, {"type": "tool_search"}]
    )
    assert list(shown_tools(agent)) == ["found"]
    skill = {"name": "pdf", "description": "Reads PDFs.", "path": "/skills/pdf"}
    create(tools=[{"type": "shell", "environment": {"type": "local", "skills": [skill]}}])
    assert all(words in shown_tools(agent)["shell"]["description"] for words in skill.values())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "true", "restart": False}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "7"}),
        (
            "text_editor_20250728",
            "str_replace_based_edit_tool",
            {"command": "insert", "path": "a", "insert_line": 1, "insert_text": "2"},
        ),
        ("memory_20250818", "memory", {"command": "view", "path": "/memories", "view_range": [1, 2]}),
        ("computer_20250124", "computer", {"action": "scroll", "coordinate": [1, 2], "scroll_amount": 3}),
    ],
)
def test_anthropics_tools_are_shown_with_their_arguments(agent, clients, kind, name, arguments, stream):
    agent.say("</think>" + written(name, arguments))
    answer = clients.send(Way("messages", stream), {"tools": [{"type": kind, "name": name}]}, HELLO)
    assert (answer.calls, answer.finish) == ([(name, arguments)], "tool_calls")
    properties = shown_tools(agent)[name]["parameters"]["properties"]
    assert all(value in properties[key].get("enum", [value]) for key, value in arguments.items())


def test_the_memory_tool_has_the_sdks_commands_and_arguments(agent, clients):
    tools = [{"type": "memory_20250818", "name": "memory", "strict": True}]
    clients.send(Way("messages", False), {"tools": tools})
    properties = shown_tools(agent)["memory"]["parameters"]["properties"]
    commands = [command.model_fields for command in get_args(get_args(BetaMemoryTool20250818Command)[0])]
    assert properties.keys() == {name for fields in commands for name in fields}
    assert set(properties["command"]["enum"]) == {get_args(f["command"].annotation)[0] for f in commands}
