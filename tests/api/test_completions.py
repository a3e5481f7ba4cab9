"""Raw completions through the official client."""

import pytest

from tests.api.fake import EOS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of this whole endpoint


@pytest.fixture
def complete(server, client):
    def create(prompt, stream=False, **fields):
        return client.completions.create(model="any", prompt=prompt, stream=stream, extra_body=fields)

    return create


def test_the_reply_continues_the_prompt_untouched(server, complete):
    server.say(" <think>a</think>\n")
    assert complete("Once").choices[0].text == " <think>a</think>\n"
    assert server.engine.requests[0].prompt == server.tokens("Once")


def test_the_reply_may_finish_the_prompts_last_character(server, complete):
    *prompt, last = server.tokens("a 🦩")
    server.engine.script = [last, EOS]
    assert complete(prompt).choices[0].text == "🦩"
    assert complete(prompt, echo=True).choices[0].text == "a 🦩"


def test_sixteen_tokens_unless_told_otherwise(server, complete):
    server.engine.script = [100] * 20 + [EOS]
    assert complete("Once").usage.completion_tokens == 16
    assert complete("Once", max_tokens=None).usage.completion_tokens == 21


def test_a_batch_gives_n_choices_for_each_prompt_in_order(server, complete):
    server.engine.script = lambda request: [*request.prompt, EOS]
    reply = complete(["a long prompt", "short"], n=2)
    assert [choice.text for choice in reply.choices] == ["a long prompt"] * 2 + ["short"] * 2
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 12)
    assert reply.usage.prompt_tokens_details.cached_tokens == 2


def test_echo_scores_token_prompts_as_lm_eval_asks(server, complete):
    server.engine.script = [100]
    prompts = [[11, 12, 13], [11, 12, 14, 15]]
    reply = complete(prompts, echo=True, logprobs=1, max_tokens=1, temperature=0, seed=1234)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        scores = choice.logprobs
        assert scores.token_logprobs == [None, *(-token / 1024 for token in [*prompt[1:], 100])]
        assert scores.top_logprobs[0] is None
        assert [max(top.values()) for top in scores.top_logprobs[1:]] == scores.token_logprobs[1:]
        assert "".join(scores.tokens) == choice.text


def test_offsets_point_into_the_echoed_text(server, complete):
    server.say(" upon a time")
    (choice,) = complete("Café once", echo=True, logprobs=0, max_tokens=3).choices
    assert choice.text == "Café once upon a time"
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text[offset:].startswith(token)


def test_echo_alone(server, complete):
    server.say(" more")
    reply = complete("one two", echo=True, logprobs=2, max_tokens=0)
    (choice,) = reply.choices
    assert (choice.text, choice.logprobs.tokens, choice.finish_reason) == (
        "one two",
        ["one", " two"],
        "length",
    )
    assert (reply.usage.completion_tokens, server.engine.requests[0].max_tokens) == (0, 1)


def test_a_stream_adds_up_to_the_plain_reply(server, complete):
    server.say(" three four five")
    fields = {"echo": True, "logprobs": 2, "stop": ["two", "r f"], "return_token_ids": True}
    (plain,) = complete("one two", **fields).choices
    assert (plain.text, plain.prompt_token_ids) == ("one two three fou", server.tokens("one two"))
    first, *rest = parts = [chunk.choices[0] for chunk in complete("one two", stream=True, **fields)]
    assert "".join(part.text for part in parts) == plain.text
    assert [token for part in parts for token in part.token_ids] == plain.token_ids
    for name, values in plain.logprobs.to_dict().items():
        assert [value for part in parts for value in getattr(part.logprobs, name)] == values
    assert first.prompt_token_ids == plain.prompt_token_ids
    assert not any("prompt_token_ids" in part.to_dict() for part in rest)
