"""Drafts and the cache of a hybrid model, through the real command on two ranks."""

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from testkit.server.process import ranks_flag, serve
from testkit.small_models.trained_conversations import CONVERSATIONS, TURNS, assistant, call, result, user

LOOP = CONVERSATIONS["tool_loop"]


@pytest.fixture(scope="module")
def server(trained_qwen):
    with serve(trained_qwen.folder, *ranks_flag(2), "--max-num-seqs", 2, "--verbose") as server:
        yield server


def chat(server, messages, tools=LOOP.tools, **options):
    body = {"messages": messages, "tools": tools, "temperature": 0, "max_tokens": 60} | options
    reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=300).raise_for_status().json()
    usage = reply["usage"]
    return (
        reply["choices"][0]["message"],
        usage["prompt_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
    )


def counter(server, name):
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
    return next(
        sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}"
    )


def test_drafts_are_on_by_default_and_counted(server, trained_qwen):
    for turn in TURNS:
        prompt, reply = trained_qwen.render(turn)
        [choice] = server.complete(prompt, max_tokens=300, temperature=0, return_token_ids=True)["choices"]
        assert choice["token_ids"][:-1] == trained_qwen.tokenizer.encode(reply)
    accepted, drafted = (
        counter(server, f"spec_decode_num_{kind}_tokens_total") for kind in ("accepted", "draft")
    )
    print(f"{accepted} of {drafted} drafts accepted")
    assert drafted >= accepted > 0  # how many are drafted depends on the clock


def test_each_of_twenty_tool_rounds_computes_little_more_than_its_new_tokens(server):
    history, before, hits = [user("Is it cold in Oslo? " * 40)], 0, counter(server, "prefix_cache_hits_total")
    for n in range(20):
        _, prompt, cached = chat(server, history, max_tokens=8)
        assert prompt - cached <= prompt - before + 16 or not n
        hits, before = hits + cached + chat(server, [user(f"Name chat {n}.")], None, max_tokens=8)[2], prompt
        history += [assistant("Again.", "", call(n, "get_weather", city="Oslo")), result(n, f"{n} degrees")]
    assert counter(server, "prefix_cache_hits_total") == hits


def test_a_reply_that_is_sent_back_is_not_computed_again(server, trained_qwen):
    first, second = LOOP.turns
    salt = trained_qwen.tokenizer.encode("<|endoftext|>")  # so that no other test has left this in the cache
    prompt, longer = (
        salt + trained_qwen.tokenizer.encode(trained_qwen.render(turn)[0]) for turn in (first, second)
    )
    [choice] = server.complete(prompt, max_tokens=200, temperature=0, return_token_ids=True)["choices"]
    known = prompt + choice["token_ids"]
    assert choice["finish_reason"] == "stop"
    usage = server.complete(known + longer[-9:], max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= len(known) - 9


@pytest.mark.parametrize("preserve", [False, True])
def test_a_template_that_drops_old_reasoning_keeps_the_cache_up_to_there(server, preserve):
    options = {"max_tokens": 4, "chat_template_kwargs": {"preserve_thinking": preserve}}
    history = [user(f"{preserve} " + "z q " * 1250)]
    prompts = [chat(server, history, **options)[1]]
    assert prompts[0] > 4000
    for n in range(3):
        history += [assistant("Look again.", "", call(n, "get_weather", city="Oslo")), result(n, "snow")]
        prompts.append(chat(server, history, **options)[1])
    cached = chat(server, [*history, assistant("Done.", "Snow."), user("Thanks.")], **options)[2]
    assert cached >= prompts[-1 if preserve else 0] - 2  # a prompt ends in `<think>` and a newline


def test_the_debug_log_says_why_a_prompt_missed(server):
    for tail in 70, 71:
        server.complete([69] * 100 + [tail] * 40, max_tokens=1)
    server.wait_for_log("100 tokens match a cached prompt, but no recurrent state was kept after 0")
