"""`timings_per_token`, as llama.cpp has it."""

import pytest

from tests.api.dialects import HELLO


def timed(server, text, first, last):
    """A reply whose prompt is begun at the time 10, with 2 tokens cached. Gives the number of its tokens."""

    def script(request):
        seq, timing = server.engine.sequences[-1]
        seq.num_cached_tokens, timing.scheduled, timing.first, timing.last = 2, 10, first, last
        seq.tokens.extend(tokens)
        return tokens

    server.say(text)
    tokens, server.engine.script = server.engine.script, script
    return len(tokens)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat", "completions"])
def test_a_reply_and_each_chunk_have_the_engines_times(server, client, route, stream):
    def parts(**extra):
        fields = {"model": "", "stream": stream, "extra_body": extra}
        if stream:
            fields["stream_options"] = {"include_usage": True}
        if route == "chat":
            answer = client.chat.completions.create(messages=HELLO, **fields)
        else:
            answer = client.completions.create(prompt=[5] * 20, **fields)
        return list(answer) if stream else [answer]

    replied = timed(server, "One two three four", first=10.5, last=12.5)
    answer = parts(timings_per_token=True)
    computed = answer[-1].usage.prompt_tokens - 2
    expected = {
        "cache_n": 2,
        "prompt_n": computed,
        "prompt_ms": 500,
        "prompt_per_token_ms": round(500 / computed, 3),
        "prompt_per_second": 2 * computed,
        "predicted_n": replied,
        "predicted_ms": 2000,
        "predicted_per_token_ms": round(2000 / (replied - 1), 3),
        "predicted_per_second": (replied - 1) / 2,
    }
    assert [part.timings for part in answer] == [expected] * len(answer)
    assert not any("timings" in part.to_dict() for part in parts())


def test_a_single_token_has_no_rate(server, client):
    timed(server, "", first=11, last=11)
    reply = client.chat.completions.create(model="", messages=HELLO, extra_body={"timings_per_token": True})
    assert [reply.timings[f"predicted_{name}"] for name in ("n", "ms", "per_second")] == [1, 0, 0]
