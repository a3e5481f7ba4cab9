"""What only the Responses dialect has."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from candelabra.api.responses import store
from candelabra.api.tools import note_hosted_tools
from tests.api.dialects import check_response_events, xml_call
from tests.api.fake import FAIL, HANG, wait_until

PATCH = '*** Begin Patch\n+ "a"\n*** End Patch\n'
EMPTY = {"parameters": {"type": "object", "properties": {}}, "strict": False}
TOOLS = [
    {"type": "function", "name": "ls", **EMPTY},
    {
        "type": "namespace",
        "name": "mcp__notes__",
        "description": "A notebook.",
        "tools": [{"type": "function", "name": name, **EMPTY} for name in ("ls", "add")],
    },
    {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: x"},
    },
    {"type": "web_search"},
]
CALLS = "\n".join([xml_call("ls"), xml_call("mcp__notes__ls"), xml_call("patch", input=PATCH)])
REPLY = f"Hm é.\n</think>\n\nWait.\n\n{CALLS}"


@pytest.fixture
def responses(agent, clients):
    return clients.openai.responses


@pytest.fixture
def create(responses):
    return lambda input="Hi", **fields: responses.create(model="any", input=input, **fields)


@pytest.mark.parametrize("stream", [False, True])
def test_each_kind_of_tool_comes_back_in_its_own_shape(agent, create, caplog, stream):
    note_hosted_tools.cache_clear()
    agent.say(REPLY)
    create(tools=TOOLS)
    reply = create(tools=TOOLS, stream=stream)
    if stream:
        check = TypeAdapter(ResponseStreamEvent).validate_python
        check_response_events(events := [check(event.to_dict()) for event in reply])
        reply = events[-1].response
    plain, grouped, custom = Response.model_validate(reply.to_dict()).output[2:]
    assert (plain.type, plain.name, plain.namespace, plain.arguments) == ("function_call", "ls", None, "{}")
    assert (grouped.type, grouped.name, grouped.namespace) == ("function_call", "ls", "mcp__notes__")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", PATCH)
    assert all(word in agent.prompt() for word in ("mcp__notes__add", "A notebook.", "start: x"))
    assert "web_search" not in agent.prompt() and caplog.text.count("web_search") == 1
    assert reply.usage.output_tokens_details.reasoning_tokens == len(agent.tokens("Hm é.\n</think>"))


@pytest.mark.parametrize("how", ["items", "sealed reasoning", "references", "previous_response_id"])
def test_every_way_of_going_on_repeats_the_reply_to_the_token(agent, create, how):
    agent.say(REPLY)
    first = create(tools=TOOLS, instructions="Work.")
    so_far = agent.engine.requests[0].prompt + agent.engine.script
    items = [{"role": "user", "content": "Hi"}, *(item.to_dict() for item in first.output)]
    fields = {"tools": TOOLS, "instructions": "Work."}
    if how == "sealed reasoning":
        del items[1]["content"]
    elif how == "references":
        items[1:] = [{"type": "item_reference", "id": item.id} for item in first.output]
    elif how == "previous_response_id":
        items, fields["previous_response_id"] = [], first.id
    outputs = ["A", [{"type": "input_text", "text": "B"}], "C"]
    for call, output in zip(first.output[2:], outputs, strict=True):
        items.append({"type": f"{call.type}_output", "call_id": call.call_id, "output": output})
    create(items, **fields)
    assert agent.engine.requests[1].prompt[: len(so_far)] == so_far
    assert all(f"tool\n{text}<" in agent.prompt() for text in "ABC")


def test_instructions_are_not_carried_over(agent, create):
    create("Again", previous_response_id=create("First", instructions="OTTER").id)
    assert "First" in agent.prompt() and "OTTER" not in agent.prompt()


def test_a_response_is_stored_unless_told_otherwise(agent, create, responses):
    agent.say("Hm.</think>Yes.")
    kept, unkept = create(), create(store=False)
    assert responses.retrieve(kept.id) == responses.cancel(kept.id) == kept
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(unkept.id)
    with pytest.raises(openai.NotFoundError, match="no response") as caught:
        create(previous_response_id=unkept.id)
    assert caught.value.code == "previous_response_not_found"
    with pytest.raises(openai.NotFoundError, match="no item"):
        create([{"id": unkept.output[0].id}])


@pytest.mark.parametrize(("limit", "value"), [("MAX_RESPONSES", 2), ("MAX_BYTES", 7000)])
def test_the_store_is_bounded_and_a_chain_outlives_its_start(
    agent, create, responses, monkeypatch, limit, value
):
    monkeypatch.setattr(store, limit, value)
    chain = [create(" one" * 500)]
    for _ in range(4):
        chain.append(create(previous_response_id=chain[-1].id))
    assert " one" * 500 in agent.prompt() and responses.retrieve(chain[-2].id) == chain[-2]
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(chain[-3].id)


@pytest.mark.parametrize(("end", "status"), [(2, "completed"), (FAIL, "failed")])
def test_a_background_response_is_fetched_later(agent, create, responses, end, status):
    agent.say("Hm.</think>Yes.", end)
    reply = create(background=True)
    assert reply.status == "in_progress"
    wait_until(lambda: responses.retrieve(reply.id).status == status)


def test_cancel_ends_the_work(agent, create, responses):
    agent.say("Hm.", end=HANG)
    reply = create(background=True)
    with pytest.raises(openai.BadRequestError, match="not ended"):
        create(previous_response_id=reply.id)
    assert responses.cancel(reply.id).status == responses.retrieve(reply.id).status == "cancelled"
    wait_until(lambda: agent.engine.running == 0)

    events = create(stream=True)
    running = next(events).response
    next(event for event in events if event.type == "response.reasoning_text.delta")
    responses.cancel(running.id)
    *_, last = events
    assert last.response.status == "cancelled" and last.response.output[0].status == "incomplete"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["ls", "patch"])
@pytest.mark.parametrize(("limit", "details"), [(20, {"reason": "max_output_tokens"}), (None, None)])
def test_half_a_call_is_no_item(agent, create, name, limit, details, stream):
    agent.say("</think>" + xml_call(name, input="a b c d e f g h i j k l m n o p")[:-40])
    reply = create(tools=TOOLS, max_output_tokens=limit, stream=stream)
    if stream:
        *events, last = reply
        assert not any(event.type.endswith(".done") for event in events)
        reply = last.response
    assert (reply.status, reply.to_dict()["incomplete_details"], reply.output) == ("incomplete", details, [])


@pytest.mark.parametrize(
    "fields",
    [
        {"input": []},
        {"input": [{"type": "compaction_trigger"}]},
        {"conversation": "c"},
        {"top_logprobs": 21},
        {"background": True, "store": False},
    ],
)
def test_refusals_name_their_field(create, fields):
    with pytest.raises(openai.BadRequestError) as caught:
        create(**fields)
    assert caught.value.param == next(iter(fields))
