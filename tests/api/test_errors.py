"""Bad requests, and failures of the engine."""

import json

import openai
import pytest

from tests.api.dialects import FAILURE, PATHS, body_for, function
from tests.api.fake import CAPACITY, CRASH, FAIL, HANG

CHAT, RAW = "/v1/chat/completions", "/v1/completions"
USER = {"role": "user", "content": "Hello"}
GOOD = {"messages": [USER], "prompt": "Hello", "stream": True}


def error_of(response, status):
    assert response.status_code == status
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


BAD_FOR_BOTH = {
    "temperature": [-1, 1e39, "hot", "nan", "inf"],
    "top_k": [-2, 1.5],
    "top_p": [1.1],
    "min_p": [-0.1],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "repetition_penalty": [0, 1e-50],
    "n": [0, 10**30],
    "seed": ["x"],
    "max_tokens": [-3, 1.5, True],
    "min_tokens": [-1, 256],
    "logit_bias": [
        {"1": True},
        {"-1": 1},
        {str(CAPACITY.vocab): 1},
        {"1": 1e10},
        dict.fromkeys(range(1025), 1),
        [[1]],
    ],
    "stop": [5, [5], ["a"] * 65, "a" * 1025],
    "stop_token_ids": [[-1], [10**30]],
    "tools": [[{"type": "function", "function": {}}], [{"type": "function", "function": {"name": "a b"}}]],
    "response_format": [
        {"type": "xml"},
        {"type": "json_schema"},
        {"type": "json_schema", "schema": {"type": 5}},
    ],
    "structured_outputs": [{"json": "{"}, {"regex": "("}, {"choice": []}, {"regex": "a", "choice": ["a"]}],
    "guided_regex": ["(?<=a)b"],
    "guided_grammar": ["start: x"],
}
BAD_FOR_CHAT = {
    "top_logprobs": [2, 21],
    "chat_template_kwargs": [[]],
    "tool_choice": ["always", "required", {"type": "function", "function": {"name": "absent"}}],
    "reasoning_effort": ["some"],
    "thinking_token_budget": [-2],
    "messages": [
        None,
        [],
        ["Hello"],
        [{"role": "wizard", "content": "a"}],
        [{"role": "user", "content": 5}],
        [{"role": "user", "content": [{"type": "text"}]}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
    ],
}
BAD_FOR_RAW = {
    "logprobs": [-1, 21],
    "prompt": [None, "", [], [[]], ["a", ""], [1, "a"], [-1], [CAPACITY.vocab], [[10**30]], [1.5]],
}


@pytest.mark.parametrize(
    ("path", "field", "values"),
    [(CHAT, *bad) for bad in (BAD_FOR_BOTH | BAD_FOR_CHAT).items()]
    + [(RAW, *bad) for bad in (BAD_FOR_BOTH | BAD_FOR_RAW).items()],
)
def test_a_bad_field_is_named_before_any_stream_starts(server, http, path, field, values):
    for value in values:
        error = error_of(http.post(path, json=GOOD | {field: value}), 400)
        assert (error["type"], error["param"]) == ("invalid_request_error", field), value
    assert not server.engine.requests


def test_a_failure_of_the_engine_reaches_every_client(agent, ask):
    agent.say("So far", end=FAIL)
    with pytest.raises(FAILURE, match="not finite"):
        ask()


@pytest.mark.parametrize("depth", [100, 120, 5000])
def test_a_deep_schema_is_no_internal_error(agent, clients, depth):
    schema = '{"items": ' * depth + "{}" + "}" * depth
    for dialect, path in PATHS.items():
        body = json.dumps(body_for(dialect, [USER], [function("f", "HOLE", strict=True)]))
        assert clients.http.post(path, content=body.replace('"HOLE"', schema)).status_code in (200, 400)


def test_a_missing_field_is_named(server, http):
    assert error_of(http.post(CHAT, json={}), 400)["param"] == "messages"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "\xff"}',
        rb'{"prompt": "\ud800"',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        pytest.param(b'{"prompt": "a", "top_p": 1' + b"0" * 400 + b"}", id="huge"),
        pytest.param(b'{"prompt": "a", "seed": 1' + b"0" * 5000 + b"}", id="huger"),
        pytest.param(b'{"x": ' + b"[" * 100_000, id="deep"),
    ],
)
def test_bad_json(server, http, body):
    error_of(http.post(RAW, content=body), 400)


def test_overflow_gives_both_numbers(server, http):
    assert http.post(RAW, json={"prompt": [5] * 255}).json()["usage"]["total_tokens"] == 256
    for path, body, size in [
        (RAW, {"prompt": [5] * 256}, "256 tokens"),
        (RAW, {"prompt": " one" * 300}, "300 tokens"),
        (RAW, {"prompt": "a" * 81 * 10**5}, "at least "),
        (CHAT, {"messages": [USER] * 50}, "304 tokens"),
    ]:
        error = error_of(http.post(path, json=body), 400)
        assert error["code"] == "context_length_exceeded"
        assert "is 256 tokens" in error["message"] and f"has {size}" in error["message"]


def test_wrong_paths_and_methods(server, http):
    error_of(http.get("/v1/nothing"), 404)
    error_of(response := http.get(CHAT), 405)
    assert response.headers["allow"] == "POST"


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fault", "message"), [(FAIL, "not finite"), (CRASH, "an internal error")])
def test_one_failed_choice_fails_the_reply_and_ends_the_others(server, stream, fault, message):
    server.engine.script = lambda request: [100, fault if request.prompt == [5] else HANG]
    # A client of its own, because the server closes the connection after a crash.
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    with client, pytest.raises(openai.APIError if stream else openai.InternalServerError, match=message):
        list(client.completions.create(model="any", prompt=[[4], [5]], stream=stream))
