"""Tokens in and tokens out: /inference/v1/generate, and the round trip from the render routes."""

import json

import pytest
from msgspec.structs import replace

from testkit.small_models.trained_conversations import tool
from tests.api.dialects import HELLO, body_for, function, xml_call
from tests.api.fake import EOS, FAIL, HANG, wait_until
from tests.api.test_images import URL, see

PATH = "/inference/v1/generate"
TOOLS = [tool("f", "", city="string")]
CALL = xml_call("f", city="Oslo")
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
STRICT_FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA, "strict": True}}


def post(http, tokens=(5, 6), fields=(), **params):
    return http.post(PATH, json={"token_ids": tokens, "sampling_params": params} | dict(fields))


def chunks_of(response):
    *events, done = (line.removeprefix("data: ") for line in response.text.split("\n\n") if line)
    assert done == "[DONE]"
    return list(map(json.loads, events))


def tokens_of(response):
    """By choice."""
    is_stream = "event-stream" in response.headers["content-type"]
    tokens = {}
    for part in chunks_of(response) if is_stream else [response.json()]:
        for choice in part["choices"]:
            tokens.setdefault(choice["index"], []).extend(choice.get("token_ids", ()))
    return tokens


def test_a_reply_is_token_ids(server, http):
    server.engine.script = [*range(100, 130), EOS]
    reply = post(http, fields={"request_id": "mine", "return_token_ids": True}, n=2, temperature=0).json()
    choice = {
        "logprobs": None,
        "finish_reason": "stop",
        "stop_reason": None,
        "token_ids": server.engine.script,
    }
    assert reply["choices"] == [{"index": 0} | choice, {"index": 1} | choice]
    assert (reply["request_id"], reply["model"]) == ("generate-tokens-mine", "scripted")
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (2, 62)
    request = server.engine.requests[0]
    assert request.prompt == reply["prompt_token_ids"] == [5, 6]
    assert (request.max_tokens, request.sampling.temperature) == (254, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_how_a_reply_ends(server, http, stream):
    server.say("one two three")
    one, two, _, _ = server.engine.script
    for params, ending in [
        ({"max_tokens": 2}, ("length", None)),
        ({"stop": "two"}, ("stop", "two")),
        ({"stop_token_ids": [two]}, ("stop", two)),
    ]:
        response = post(http, fields={"stream": stream}, **params)
        [last] = (chunks_of(response)[-1] if stream else response.json())["choices"]
        assert (last["finish_reason"], last["stop_reason"]) == ending
        assert tokens_of(response) == {0: [one, two]}


def test_a_stream_ends_with_its_usage_or_its_error_or_its_client(server, http):
    fields = {"stream": True, "stream_options": {"include_usage": True}}
    server.engine.script = [100, 101, EOS]
    last = chunks_of(post(http, fields=fields))[-1]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)
    server.engine.script = [100, FAIL]
    assert "not finite" in chunks_of(post(http, fields=fields))[-1]["error"]["message"]
    server.engine.script = [HANG]
    with http.stream("POST", PATH, json={"token_ids": [5], "sampling_params": {}} | fields):
        wait_until(lambda: server.engine.running)
    wait_until(lambda: not server.engine.running)


def test_logprobs_of_the_reply_and_of_the_prompt(server, http):
    def entry(token, rank):
        return {"token_id": token, "token": f"token_id:{token}", "logprob": -token / 1024, "rank": rank}

    server.engine.script = [100]
    reply = post(http, [5, 6], logprobs=2, prompt_logprobs=1, max_tokens=1).json()
    scores = {"content": [entry(100, 1) | {"top_logprobs": [entry(100, 1), entry(101, 2)]}]}
    assert (reply["choices"][0]["logprobs"], reply["choices"][0]["token_ids"]) == (scores, [100])
    assert reply["prompt_logprobs"] == [None, {"6": entry(6, 1)}]
    [chunk] = chunks_of(post(http, fields={"stream": True}, logprobs=0, max_tokens=1))
    assert chunk["choices"][0]["logprobs"]["content"][0]["top_logprobs"] == [entry(100, None)]
    assert post(http, prompt_logprobs=0, max_tokens=1).json()["choices"][0]["logprobs"] is None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "chat/completions",
            body_for("chat", n=2, top_p=0.5, logit_bias={"7": 3}, cache_salt="a", priority=2),
        ),
        ("chat/completions", body_for("chat", stop=["."], logprobs=True, top_logprobs=2)),
        ("chat/completions", body_for("chat", ignore_eos=True, limit=5, min_tokens=2)),
        ("chat/completions", body_for("chat", schema=SCHEMA, budget=7)),
        ("chat/completions", body_for("chat", schema=SCHEMA, thinking=False)),
        ("chat/completions", body_for("chat") | {"response_format": STRICT_FORMAT}),
        ("chat/completions", body_for("chat", guided_choice=["a", "b"])),
        ("chat/completions", body_for("chat", HELLO, TOOLS, choice="f")),
        ("chat/completions", body_for("chat", HELLO, TOOLS, choice="none")),
        ("chat/completions", body_for("chat", HELLO, TOOLS, parallel=False)),
        ("chat/completions", body_for("chat", HELLO, [function("f", SCHEMA, strict=True)])),
        ("completions", {"prompt": "a", "stop": ".", "repetition_penalty": 1.5}),
        ("completions", {"prompt": "a<think>", "guided_regex": "b+", "max_tokens": None}),
    ],
)
def test_what_was_rendered_runs_as_the_request_itself(agent, clients, path, body, stream):
    agent.say(f"Hm. So.</think>Yes. No.{CALL}{CALL}")
    body = body | {"seed": 3, "stream": stream, "return_token_ids": True}
    direct = clients.http.post(f"/v1/{path}", json=body)
    wanted, agent.engine.requests = agent.engine.requests, []

    rendered = clients.http.post(f"/v1/{path}/render", json=body).json()
    again = clients.http.post(PATH, json=rendered[0] if path == "completions" else rendered)
    assert again.headers["content-type"] == direct.headers["content-type"]
    assert wanted and [replace(request, job=wanted[0].job) for request in agent.engine.requests] == wanted
    assert tokens_of(again) == tokens_of(direct)


def test_a_grammar_and_a_budget_wait_for_reasoning_that_the_tokens_have_opened(agent, clients):
    def constraint(text, **fields):
        params = {"structured_outputs": {"regex": "a"}} | fields.pop("params", {})
        assert post(clients.http, agent.tokens(text), fields, **params).status_code == 200
        return agent.engine.requests[-1].sampling.constraint

    [close] = agent.tokens("</think>")
    opened = constraint("Hi<think>\n", params={"thinking_token_budget": 4})
    assert (opened.reasoning_end, opened.reasoning_budget) == (close, 4)
    assert constraint("<think>Hm", reasoning_ended=False).reasoning_end == close
    assert constraint("Hi").reasoning_end is constraint("<think>", reasoning_ended=True).reasoning_end is None


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [-1]}, "token_ids"),
        ({"token_ids": [10**6]}, "token_ids"),
        ({"token_ids": [5] * 256}, "token_ids"),
        ({"token_ids": [5] * 256, "chat_context": {"start": "text"}}, "token_ids"),
        ({"chat_context": {"start": "text", "tool_choice": "required"}}, "tool_choice"),
        ({"sampling_params": None}, "sampling_params"),
        ({"sampling_params": {"top_p": 2}}, "sampling_params"),
        ({"sampling_params": {"bad_words": ["a"]}}, "sampling_params"),
        ({"sampling_params": {"extra_args": {"a": 1}}}, "sampling_params"),
        ({"sampling_params": {"structured_outputs": {"grammar": "start: a"}}}, "sampling_params"),
        ({"sampling_params": {"thinking_token_budget": 5}}, "sampling_params"),
        ({"sampling_params": {"cache_salt": "a"}}, "sampling_params"),
        ({"sampling_params": {"prompt_logprobs": 1}, "stream": True}, "sampling_params"),
        ({"features": {"mm_hashes": {}}}, "features"),
        ({"kv_transfer_params": {"do_remote_decode": True}}, "kv_transfer_params"),
        ({"output_mode": "text"}, "output_mode"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_refusal_names_its_field(server, http, fields, param):
    response = post(http, fields=fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert not server.engine.requests


def test_each_prompt_of_a_rendered_batch_runs(server, http):
    for body in http.post("/v1/completions/render", json={"prompt": ["a", "b c"]}).json():
        assert http.post(PATH, json=body).status_code == 200
    assert [request.prompt for request in server.engine.requests] == [
        server.tokens("a"),
        server.tokens("b c"),
    ]


def test_a_rendered_image_is_not_run_without_its_pixels(tmp_path, http):
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": URL}}]}]
    with see(tmp_path) as seeing:
        rendered = http.post(f"{seeing.url}/v1/chat/completions/render", json={"messages": messages}).json()
        [place] = rendered["features"]["mm_placeholders"]["image"]
        placeholder = seeing.tokenizer.find("<|image_pad|>")
        assert (place["offset"], place["length"]) == (
            rendered["token_ids"].index(placeholder),
            rendered["token_ids"].count(placeholder),
        )
        assert http.post(seeing.url + PATH, json=rendered).json()["error"]["param"] == "features"
