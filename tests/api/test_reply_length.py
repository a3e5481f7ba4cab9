"""The least and the most tokens of a reply, and the word for how it ended."""

import pytest
from anthropic.types import Message
from hypothesis import given
from hypothesis import strategies as st

from candelabra.api.reply.stops import StopScanner
from testkit.small_models.trained_conversations import user
from tests.api.dialects import HELLO, REFUSAL, Answer
from tests.api.fake import EOS


def test_min_tokens_bars_every_stop_token(agent, ask):
    ask(min_tokens=5, stop_token_ids=[9])
    constraint = agent.engine.requests[-1].sampling.constraint
    assert (constraint.min_tokens, constraint.stop_tokens) == (5, (EOS, 9))
    ask(
        min_tokens=1, limit=1, ignore_eos=True
    )  # as benchmarks ask: no token stops it, so no step needs a mask
    assert agent.engine.requests[-1].sampling.constraint is None
    with pytest.raises(REFUSAL, match="`min_tokens` is more than the 4 tokens"):
        ask(min_tokens=5, limit=4)


STOPPED_AT = {
    0: "one",
    1: "one",
    2: "one, two",
    3: "one, two",
    4: "one, two, three",
    6: "one, two, three, four",
}


def test_a_stop_string_counts_only_after_min_tokens(agent, ask):
    agent.say("one, two, three, four")
    assert {least: ask(min_tokens=least, stop=",", thinking=False).text for least in STOPPED_AT} == STOPPED_AT
    agent.say("one</think>two, three, four")  # the reasoning counts too
    assert ask(min_tokens=4, stop=",") == Answer("one", "two, three")


def test_so_it_does_in_a_completion(server, http):
    server.say("one, two, three, four")
    for least, text in STOPPED_AT.items():
        reply = http.post("/v1/completions", json={"prompt": "a", "min_tokens": least, "stop": ","}).json()
        assert reply["choices"][0]["text"] == text


@given(st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=3)), st.integers(0, 12))
def test_the_first_stop_string_to_end_past_the_early_text_wins(text, stops, early):
    scanner = StopScanner(stops)
    passed = scanner.feed(text[:early], may_stop=False) + scanner.feed(text[early:], last=True)
    starts = (
        end - len(stop)
        for end in range(early + 1, len(text) + 1)
        for stop in sorted(stops, key=len, reverse=True)
        if text[:end].endswith(stop)
    )
    assert passed == text[: next(starts, None)]


def test_a_limit_of_zero_only_computes_the_prompt(agent, clients, way):
    agent.say("Hm.</think>Yes.")
    for fields in {"max_tokens": 0}, {"n_predict": 0}, {"prompt_cache_options": {"prewarm": True}}:
        answer, request = clients.send(way, fields), agent.engine.requests[-1]
        assert answer == Answer(finish="stop" if way.dialect == "responses" else "length")
        assert (answer.usage[0], answer.usage[2], request.max_tokens) == (len(request.prompt), 0, 1)


def test_so_it_does_for_a_completion(server, http):
    server.say("Yes")
    reply = http.post("/v1/completions", json={"prompt": "a", "max_tokens": 0, "logprobs": 1}).json()
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_messages_says_which_limit_ended_the_reply(agent, clients, stream):
    def reply(max_tokens, messages):
        request = {"model": "any", "max_tokens": max_tokens, "messages": messages}
        if not stream:
            return Message.model_validate(clients.anthropic.messages.create(**request).to_dict())
        with clients.anthropic.messages.stream(**request) as events:
            return events.get_final_message()

    agent.say(" word" * 200)
    long = [user(" one" * 4000)]
    full = reply(1000, long)
    room = 4096 - len(agent.engine.requests[-1].prompt)
    assert (full.stop_reason, full.usage.output_tokens) == ("model_context_window_exceeded", room)
    assert [reply(limit, long).stop_reason for limit in (room, room - 1)] == ["max_tokens"] * 2
    warmed = reply(0, HELLO)
    assert (warmed.stop_reason, warmed.content) == ("max_tokens", [])
    agent.say("Yes.")
    assert reply(1000, long).stop_reason == "end_turn"
