"""The calls that the two SDKs have for our routes, with each answer and event held to the SDK's own types."""

import anthropic
import httpx
import openai
import pytest

from candelabra.api.http import limits
from candelabra.api.responses import store
from testkit.small_models.trained_conversations import tool
from tests.api.dialects import HELLO, PATHS, Clients, body_for, xml_call
from tests.api.fake import EOS, FAIL, FULL, HANG, serve_agent, wait_until

NAMES = "scripted", "Qwen/Qwen3.5-4B", "/models/a b/v1/"
STRICT = {"max_retries": 0, "timeout": 600, "_strict_response_validation": True}
TOOLS = [tool("f", "", city="string")]
CALL = xml_call("f", city="Oslo")


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    settings = {
        "aliases": NAMES[1:],
        "api_keys": ("mine", "other"),
        "allowed_origins": ("http://localhost:1",),
    }
    with (
        serve_agent(tmp_path_factory.mktemp("strict"), **settings) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="mine", **STRICT) as server.openai,
        anthropic.Anthropic(base_url=server.url, api_key="mine", **STRICT) as server.anthropic,
    ):
        yield server


@pytest.fixture
def sdk(strict):
    strict.engine.reset()
    strict.say("Hm.</think>Yes.")
    return strict


@pytest.fixture(params=["plain", "beta"])
def responses(sdk, request):
    return sdk.openai.responses if request.param == "plain" else sdk.openai.beta.responses


def creators(sdk, dialect):
    return {
        "chat": [sdk.openai.chat.completions.create],
        "responses": [sdk.openai.responses.create, sdk.openai.beta.responses.create],
        "messages": [sdk.anthropic.messages.create, sdk.anthropic.beta.messages.create],
    }[dialect]


@pytest.mark.parametrize(
    ("text", "end", "fields"),
    [
        ("Hm.</think>Oslo", EOS, {}),
        (f"Hm.</think>Well.{CALL}{CALL}", EOS, {}),
        (f"</think>{CALL}", EOS, {"choice": "f"}),
        ("</think>Oslo", EOS, {"schema": {"type": "object"}, "thinking": False}),
        ("Hm.</think>Oslo, then", EOS, {"stop_sequences": [","]}),
        ("Hm.</think>Oslo, and so on and on and on and on", EOS, {"limit": 9}),
        (f"Hm.</think>Oslo{CALL[:-25]}", FULL, {}),
    ],
    ids=["text", "calls", "forced", "schema", "stop", "limit", "full context"],
)
def test_every_kind_of_reply_is_valid(sdk, way, text, end, fields):
    sdk.engine.script = [*sdk.tokens(text), end]
    body = body_for(way.dialect, HELLO, TOOLS, **fields)
    if way.dialect == "chat":
        body |= {"logprobs": True, "top_logprobs": 2, "n": 2, "stream_options": {"include_usage": True}}
    least = {"input": ""} if way.dialect == "responses" else {"messages": [], "max_tokens": 1}
    for create in creators(sdk, way.dialect):
        reply = create(model="any", stream=way.stream, extra_body={"max_tokens": None} | body, **least)
        parts = list(reply) if way.stream else [reply]
        assert "Os" in "".join(part.to_json() for part in parts)


def test_the_validation_is_on():
    answer = httpx.Response(200, json={"object": "list", "data": [{"id": "a"}]})
    with (
        httpx.Client(transport=httpx.MockTransport(lambda request: answer)) as http,
        pytest.raises(openai.APIResponseValidationError),
    ):
        openai.OpenAI(base_url="http://localhost", api_key="a", http_client=http, **STRICT).models.list()


def test_a_response_that_fails_is_valid(sdk, responses, monkeypatch):
    sdk.say("Hm.", end=FAIL)
    *_, last = responses.create(model="any", input="Hi", stream=True)
    assert responses.retrieve(last.response.id).error.code == "server_error"
    sdk.say("Hm. " * 20)
    monkeypatch.setattr(limits.REPLY, "most", 1000)
    name = responses.create(model="any", input="Hi", background=True).id
    wait_until(lambda: responses.retrieve(name).status == "failed")
    assert "the limit is 1,000" in responses.retrieve(name).error.message


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_completion_is_valid(sdk):
    request = {"model": "any", "prompt": ["a", "b"], "logprobs": 1, "max_tokens": 1}
    assert len(sdk.openai.completions.create(**request).choices) == 2
    # One token only: this SDK has no type for a chunk without `finish_reason`, though OpenAI sends those too.
    chunks = list(
        sdk.openai.completions.create(**request, stream=True, stream_options={"include_usage": True})
    )
    assert chunks[-1].usage.completion_tokens == 2


def test_models_are_listed_and_retrieved_under_each_name(sdk):
    for models in sdk.openai.models, sdk.anthropic.models, sdk.anthropic.beta.models:
        listed = list(models.list())
        assert [model.id for model in listed] == list(NAMES)
        assert [models.retrieve(name) for name in NAMES] == listed
        assert models.retrieve("gpt-4o") == listed[0]
    assert sdk.openai.get(f"/models/{NAMES[1]}", cast_to=object)["id"] == NAMES[1]  # slashes as they are


def test_anthropics_list_of_models_has_pages(sdk):
    def ids(**query):
        return [model.id for model in sdk.anthropic.models.list(**query)]

    assert len(sdk.anthropic.models.list(limit=2).data) == 2
    assert ids(limit=1) == ids(lifecycle=["active", "retired"]) == list(NAMES)
    assert ids(limit=1, before_id=NAMES[2]) == [NAMES[1], NAMES[0]]
    assert ids(after_id=NAMES[2]) == ids(lifecycle=["retired"]) == []
    with pytest.raises(anthropic.BadRequestError, match="after_id"):
        ids(after_id="nobody")


def test_tokens_are_counted_as_a_request_would_have_them(sdk, responses):
    first = responses.create(model="any", input="Hi")
    tools = body_for("responses", HELLO, TOOLS)["tools"]
    request = {"input": "More", "instructions": "Be brief", "tools": tools, "previous_response_id": first.id}
    counted = responses.input_tokens.count(**request).input_tokens
    assert len(sdk.engine.requests) == 1
    assert counted == responses.create(model="any", **request).usage.input_tokens > first.usage.input_tokens
    assert responses.input_tokens.count(input=" a" * 5000).input_tokens > 5000  # longer than the context
    with pytest.raises(openai.NotFoundError):
        responses.input_tokens.count(input="Hi", previous_response_id="resp_none")


def test_anthropics_count_is_valid(sdk):
    for messages in sdk.anthropic.messages, sdk.anthropic.beta.messages:
        counted = messages.count_tokens(model="any", messages=HELLO).input_tokens
        messages.create(model="any", messages=HELLO, max_tokens=9)
        assert counted == len(sdk.engine.requests[-1].prompt)


def test_input_items_come_in_pages(sdk, responses):
    sent = [{"role": ("user", "assistant")[n % 2], "content": str(n), "id": "same"} for n in range(25)]
    name = responses.create(model="any", input=sent).id

    def texts(items):
        return [int(item.content[0].text) for item in items]

    page = responses.input_items.list(name)
    assert page.has_more and texts(page.data) == list(range(24, 4, -1))
    assert texts(page) == list(range(24, -1, -1))
    assert texts(responses.input_items.list(name, order="asc", limit=7)) == list(range(25))
    assert list(responses.input_items.list(name, after="same")) == []
    for field, value in ("limit", 0), ("limit", 101), ("order", "up"), ("after", "nobody"):
        with pytest.raises(openai.BadRequestError) as caught:
            responses.input_items.list(name, **{field: value})
        assert caught.value.param == field


def test_input_items_are_all_that_the_model_saw_in_their_full_form(sdk, responses):
    sdk.say(f"Hm.</think>Well.{CALL}")
    tools = body_for("responses", HELLO, TOOLS)["tools"]
    first = responses.create(model="any", input="Hi", tools=tools)
    reasoning, message, call = first.output
    sent = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "snow"},
        {"type": "item_reference", "id": message.id},
        {"type": "custom_tool_call", "call_id": "c", "name": "g", "input": "x", "status": None},
        {"type": "custom_tool_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "y"}]},
        {"type": "web_search_call", "action": {"type": "search", "query": "z"}},
        {"role": "developer", "content": [{"type": "text", "text": "Go on"}]},
    ]
    second = responses.create(model="any", input=sent, tools=tools, previous_response_id=first.id)
    responses.delete(first.id)
    items = list(responses.input_items.list(second.id, order="asc"))
    assert [item.id for item in items[1:4]] == [reasoning.id, message.id, call.id]
    assert [items[n].content[0].text for n in (0, 5, 9)] == ["Hi", "Well.", "Go on"]
    assert (items[4].output, items[8].action.query, len(items)) == ("snow", "z", 10)


@pytest.mark.parametrize("state", ["finished", "unfetched", "running", "too large to keep"])
def test_a_deleted_response_is_gone_with_its_items_and_its_work(sdk, responses, state, monkeypatch):
    is_running = state in ("running", "too large to keep")
    sdk.say("Hm.</think>Yes.", end=HANG if is_running else EOS)
    if state == "too large to keep":
        monkeypatch.setattr(store, "MAX_BYTES", 1)
        stream = responses.create(model="any", input="Hi", stream=True)
        made = next(stream).response
    else:
        made = responses.create(model="any", input="Hi", background=state != "finished")
    wait_until(lambda: sdk.engine.requests and sdk.engine.running == is_running)
    assert responses.input_items.list(made.id).data[0].content[0].text == "Hi"

    responses.delete(made.id)
    wait_until(lambda: not sdk.engine.running)
    assert made.id not in sdk.service.backlog
    for call in responses.retrieve, responses.delete, responses.cancel, responses.input_items.list:
        with pytest.raises(openai.NotFoundError):
            call(made.id)
    references = ({"input": [{"type": "item_reference", "id": item.id}]} for item in made.output)
    for fields in {"input": "Hi", "previous_response_id": made.id}, *references:
        with pytest.raises(openai.NotFoundError):
            responses.create(model="any", **fields)


def test_a_deleted_response_frees_its_room(sdk, monkeypatch):
    responses, large = sdk.openai.responses, {"model": "any", "input": "Hi", "metadata": {"a": "x" * 100_000}}
    monkeypatch.setattr(store, "MAX_BYTES", 250_000)
    kept = responses.create(**large).id
    for _ in range(3):
        responses.delete(responses.create(**large).id)
    assert responses.retrieve(kept).status == "completed"


def test_a_cancelled_response_is_valid(sdk, responses):
    sdk.say("Hm.", end=HANG)
    assert (
        responses.cancel(responses.create(model="any", input="Hi", background=True).id).status == "cancelled"
    )


def test_only_its_key_lists_or_deletes_a_response(sdk):
    name = sdk.openai.responses.create(model="any", input="Hi").id
    with Clients(sdk.url, "other") as other:
        for call in other.openai.responses.delete, other.openai.responses.input_items.list:
            with pytest.raises(openai.NotFoundError):
                call(name)
        asked = {"origin": "http://localhost:1", "access-control-request-method": "DELETE"}
        assert other.http.options(f"{PATHS['responses']}/{name}", headers=asked).status_code == 200
    assert sdk.openai.responses.retrieve(name).output_text == "Yes."
