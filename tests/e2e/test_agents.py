"""Agents' loops through the official clients, against the real command and models that run."""

import json
import re
from functools import partial
from itertools import pairwise

import pytest
import torch

from testkit.server.process import GRANITE, ranks_flag, serve
from testkit.small_models.trained_conversations import (
    CONVERSATIONS,
    TURNS,
    assistant,
    call,
    result,
    tool,
    user,
)
from tests.api.dialects import PATHS, WAYS, Answer, Clients, Way, body_for, function

KM = {
    "type": "object",
    "properties": {"km": {"type": "integer"}},
    "required": ["km"],
    "additionalProperties": False,
}
every_way = pytest.mark.parametrize("way", WAYS, ids=str)
every_dialect = pytest.mark.parametrize("way", [way for way in WAYS if way.stream], ids=str)


@pytest.fixture(scope="module")
def qwen(trained_qwen):
    with (
        serve(trained_qwen.folder, *ranks_flag(2), "--max-model-len", 4096) as server,
        Clients(server.url) as clients,
    ):
        yield clients


@pytest.fixture(scope="module")
def granite():
    with serve(GRANITE, "--max-model-len", 2048) as server, Clients(server.url) as clients:
        yield clients


# Each loop sends back the very objects that the client's accumulator made, as an agent does.


def chat_loop(clients, body, run):
    messages = body.pop("messages")
    while True:
        with clients.openai.chat.completions.stream(
            model="any", messages=messages, extra_body=body
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for made in message.tool_calls:
            output = run(made.function.name, json.loads(made.function.arguments))
            messages.append({"role": "tool", "tool_call_id": made.id, "content": output})


def responses_loop(clients, body, run):
    items = body.pop("input")
    while True:
        with clients.openai.responses.stream(
            model="any", input=items, store=False, extra_body=body
        ) as stream:
            response = stream.get_final_response()
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += response.output
        for made in calls:
            output = run(made.name, json.loads(made.arguments))
            items.append({"type": "function_call_output", "call_id": made.call_id, "output": output})


def messages_loop(clients, body, run):
    messages = body.pop("messages")
    while True:
        with clients.anthropic.messages.stream(
            model="any", max_tokens=1, messages=messages, extra_body=body
        ) as stream:
            message = stream.get_final_message()
        if message.stop_reason != "tool_use":
            return message.content[-1].text
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": run(block.name, block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": message.content}, user(results)]


def loop(clients, dialect, question, tools, outputs):
    """The calls that the model made, and its last words. The tools give `outputs`, in turn."""
    calls = []

    def run(name, arguments):
        calls.append((name, arguments))
        return outputs[len(calls) - 1]

    drive = {"chat": chat_loop, "responses": responses_loop, "messages": messages_loop}[dialect]
    return calls, drive(clients, body_for(dialect, [question], tools, limit=200, temperature=0), run)


def calls_of(message):
    return [
        (made["function"]["name"], made["function"]["arguments"]) for made in message.get("tool_calls", ())
    ]


@pytest.mark.parametrize("dialect", PATHS)
@pytest.mark.parametrize("name", ["tool_loop", "parallel_calls", "typed_arguments"])
def test_a_tool_loop_with_thinking_and_xml_calls(qwen, dialect, name):
    question, calling, *results, last = CONVERSATIONS[name].messages
    outputs = [message["content"] for message in results]
    assert loop(qwen, dialect, question, CONVERSATIONS[name].tools, outputs) == (
        calls_of(calling),
        last["content"],
    )


@pytest.mark.slow
@pytest.mark.parametrize("dialect", PATHS)
def test_a_tool_loop_with_granite(granite, dialect):
    tools = [tool("get_weather", "Get the current weather in a city.", city="string")]
    calls, text = loop(
        granite, dialect, user("What is the weather in Oslo?"), tools, ['{"celsius": -17, "sky": "snow"}']
    )
    assert calls == [("get_weather", {"city": "Oslo"})] and "17" in text


@every_way
def test_every_turn_has_transformers_prompt_and_the_trained_reply(qwen, trained_qwen, way):
    for turn in TURNS:
        answer = qwen.ask(way, turn.messages, turn.tools, thinking=turn.thinking, temperature=0)
        calls = calls_of(turn.reply)
        finish = "tool_calls" if calls else "stop"
        assert answer == Answer(turn.reply["reasoning_content"], turn.reply["content"], calls, finish)
        assert answer.usage[0] == len(trained_qwen.tokenizer.encode(trained_qwen.render(turn)[0]))


@every_way
def test_a_schema_leaves_the_reasoning_free(qwen, way):
    question, reply = CONVERSATIONS["json"].messages
    assert qwen.ask(way, [question], schema=KM) == Answer(reply["reasoning_content"], '{"km": 7}')


@every_dialect
def test_grammars_make_the_model_say_what_it_never_would(qwen, way):
    question, reply = CONVERSATIONS["chat"].messages[:2]
    schema = KM | {"properties": {"km": {"enum": [11, 12]}}}
    shaped = qwen.ask(way, [question], schema=schema, temperature=0)
    assert shaped.reasoning == reply["reasoning_content"] and json.loads(shaped.text)["km"] in (11, 12)
    for thinking in True, False:
        forced = qwen.ask(
            way, [question], [function("go", schema)], choice="go", thinking=thinking, budget=30, seed=1
        )
        assert forced.calls in ([("go", {"km": 11})], [("go", {"km": 12})]) and forced.finish == "tool_calls"


def test_a_choice_among_thousands_and_a_pattern_that_counts_words(qwen):
    def complete(**fields):
        return qwen.http.post("/v1/completions", json={"prompt": "a", "seed": 0} | fields)

    labels = [f"{number * 7919} label" for number in range(5000)]
    choices = complete(guided_choice=labels, n=8, max_tokens=30).json()["choices"]
    assert {choice["text"] for choice in choices} <= set(labels)
    (words,) = complete(guided_regex=r"^(\w+\s?){1,500}$", max_tokens=300).json()["choices"]
    assert re.fullmatch(r"\w[\w\s]*", words["text"], re.ASCII)


def test_a_grammar_that_cannot_be_followed_to_its_end_is_the_requests_fault(qwen):
    body = {
        "prompt": "a",
        "guided_regex": r"((((\w+\s?){1,50}\.?){1,50},?){1,50};?){50}x{999}",
        "max_tokens": 900,
    }
    refusal = qwen.http.post("/v1/completions", json=body)
    assert refusal.status_code == 400 and "grammar cannot be followed" in refusal.text
    last = qwen.http.post("/v1/completions", json=body | {"stream": True}).text.split("data: ")
    assert any("invalid_request_error" in event for event in last[-2:])


@every_dialect
def test_a_strict_tool_corrects_the_model(qwen, way):
    tools = [
        function(
            "get_weather", {"properties": {"city": {"const": "Osaka"}}, "required": ["city"]}, strict=True
        )
    ]
    answer = qwen.ask(way, CONVERSATIONS["tool_loop"].messages[:1], tools, parallel=False, temperature=0)
    assert answer.calls == [("get_weather", {"city": "Osaka"})]


@every_dialect
def test_a_budget_cuts_the_reasoning_short(qwen, trained_qwen, way):
    question, reply = CONVERSATIONS["json"].messages
    tokenizer = trained_qwen.tokenizer
    answer = qwen.ask(way, [question], budget=3, limit=20, temperature=0)
    assert (
        answer.reasoning == tokenizer.decode(tokenizer.encode(reply["reasoning_content"])[:3]) and answer.text
    )


@every_dialect
def test_each_round_of_an_agent_resumes_the_last(qwen, way):
    def usage(messages):
        return qwen.ask(way, messages, CONVERSATIONS["tool_loop"].tools, limit=2).usage

    system = {"role": "system", "content": f"You are {way}."}
    history = [system, user("What is the weather in Oslo?")]
    rounds = [usage(history)]
    for n in range(10):
        history += [assistant("Again.", "", call(n, "get_weather", city="Oslo")), result(n, "snow")]
        history.append({"role": "system", "content": f"Budget: {91000 - n}"})
        rounds.append(usage(history))
    # A snapshot just before the prompt's end, at `<think>`, stands in for one at the end.
    assert all(cached >= earlier - 2 for (earlier, _, _), (_, cached, _) in pairwise(rounds)), rounds

    # A new question makes the template drop all that reasoning, and a new conversation shares only the head.
    assert usage([*history, assistant("", "Snow."), user("Thanks.")])[1] == rounds[0][0] - 2
    prompt, cached, _ = usage([system, user("?")])
    assert prompt - cached < 16


def test_a_changing_billing_line_keeps_the_cache(qwen):
    for number in range(2):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}]
        prompt, cached, _ = qwen.ask(
            Way("messages", False), [user("Say hello. " * 9)], system=system, limit=1
        ).usage
    assert prompt - cached <= 2


def test_a_request_for_no_tokens_warms_the_cache(qwen):
    ask = partial(qwen.ask, Way("messages", False), system="You are warm. " * 20)
    _, cold, written = ask([user("warm-up")], max_tokens=0).usage
    prompt, cached, _ = ask([user("?")], limit=1).usage
    assert written == 0 and cold < 16 and prompt - cached < 16


def test_min_tokens_holds_off_the_end_of_a_reply(qwen):
    ask = partial(qwen.ask, Way("chat", True), CONVERSATIONS["chat"].messages[:1], temperature=0)
    usual = ask()
    length = usual.usage[2] - 1  # without its stop token
    assert usual.finish == "stop" and ask(min_tokens=length) == usual
    assert ask(min_tokens=length + 5, limit=length + 6).usage[2] == length + 6


@torch.no_grad()
def test_echo_matches_a_forward_pass_cached_or_not(qwen, trained_qwen):
    prompts, oracle = [[11, 12, 13], [11, 12, 14, 15]], trained_qwen.oracle()
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "return_token_ids": True}
    for _ in range(2):
        for prompt, choice in zip(
            prompts, qwen.http.post("/v1/completions", json=body).json()["choices"], strict=True
        ):
            logprobs = oracle(torch.tensor([prompt])).logits[0].log_softmax(-1)
            expected = logprobs[range(len(prompt)), prompt[1:] + choice["token_ids"]].tolist()
            first, *rest = choice["logprobs"]["token_logprobs"]
            assert first is None and rest == pytest.approx(expected, abs=0.05)
