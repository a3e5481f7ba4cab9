"""The official client against the real command and a real model."""

import json
import socket
import subprocess
import sys

import openai
import pytest

from testkit.server.process import SMOL, serve

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions

SEATS = 4
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Tell me a story."}]
ENDLESS = {"n": SEATS, "ignore_eos": True}  # takes every seat for some 8,000 steps


@pytest.fixture(scope="module")
def client():
    with (
        serve(SMOL, "--max-num-seqs", str(SEATS), "--max-model-len", "8192") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=60) as client,
    ):
        yield client


@pytest.fixture
def chat(client):
    def create(messages, stream=False, **fields):
        return client.chat.completions.create(
            model="any", messages=messages, stream=stream, extra_body=fields
        )

    return create


def texts(reply):
    return [choice.message.content for choice in reply.choices]


def joined(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_a_reply_ends_by_itself_and_is_cached_the_second_time(chat):
    first, second = chat(FRANCE, temperature=0, max_tokens=60), chat(FRANCE, temperature=0, max_tokens=60)
    assert "Paris" in texts(first)[0] and first.choices[0].finish_reason == "stop"
    assert second.usage.prompt_tokens_details.cached_tokens == second.usage.prompt_tokens - 1
    assert [joined(chat(FRANCE, stream=True, temperature=0, max_tokens=60))] == texts(second)


def test_a_seed_repeats_its_choices_and_they_differ(chat):
    def stories(seed):
        return texts(chat(STORY, n=3, seed=seed, temperature=1.5, max_tokens=10))

    other = stories(2)  # also fills the cache, so that the next two runs compute alike
    first = stories(1)
    assert stories(1) == first
    assert len({*first, *other}) == 6


def test_stop_strings_and_tokens(client):
    def count(**fields):
        fields |= {"temperature": 0, "max_tokens": 12, "return_token_ids": True}
        return client.completions.create(model="any", prompt="1, 2, 3, 4,", extra_body=fields).choices[0]

    whole = count()
    assert (whole.text, whole.finish_reason) == (" 5, 6, 7, 8,", "length")
    assert count(stop=", 7").text == " 5, 6"
    assert count(stop_token_ids=[whole.token_ids[2]]).text == " 5"


def test_echo_scores_the_prompt_alike_when_it_is_cached(client):
    def scores():
        prompts = [[11, 12, 13], [11, 12, 14, 15]]
        reply = client.completions.create(model="any", prompt=prompts, echo=True, logprobs=1, max_tokens=1)
        return [choice.logprobs.token_logprobs for choice in reply.choices]

    for first, again, length in zip(scores(), scores(), [4, 5], strict=True):
        assert (len(first), first[0]) == (length, None)
        assert again[1:-1] == pytest.approx(first[1:-1], abs=0.05)


def test_a_bad_request_does_not_disturb_a_running_stream(client, chat):
    story = {"max_tokens": 40, "ignore_eos": True, "stream_options": {"include_usage": True}}
    stream = chat(STORY, stream=True, **story)
    next(stream)
    with pytest.raises(openai.BadRequestError, match="vocabulary"):
        client.completions.create(model="any", prompt=[10**6])
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.completions.create(model="any", prompt=[5] * 8192)
    *chunks, last, totals = stream  # tokens may share a chunk, so only `usage` counts them
    assert {chunk.choices[0].finish_reason for chunk in chunks} <= {None}
    assert (last.choices[0].finish_reason, totals.usage.completion_tokens) == ("length", 40)


def test_a_client_that_leaves_gives_up_its_seats(client, chat):
    with chat(STORY, stream=True, **ENDLESS) as stream:
        next(stream)
    with pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(model="any", messages=STORY, extra_body=ENDLESS, timeout=0.5)
    assert chat(FRANCE, n=SEATS, max_tokens=2, ignore_eos=True).usage.completion_tokens == 2 * SEATS


def bench(url, *flags):
    command = [sys.executable, "-m", "candelabra", "bench", str(url), "--reply-tokens", "4", "--rounds", "1"]
    return subprocess.run([*command, *flags], capture_output=True, text=True, timeout=300)


def test_bench_measures_each_case(client):
    flags = "--streams", "1,3", "--prompt-tokens", "20"
    results = json.loads(bench(client.base_url, *flags, "--json").stdout)["results"]
    assert [(result["streams"], result["prompt_tokens"]) for result in results] == [(1, 20), (3, 20)]
    assert all(result["first_token"] > 0 < result["throughput"] for result in results)
    rows = bench(client.base_url, *flags).stdout.splitlines()[-2:]
    assert [row.split()[:2] for row in rows] == [["1", "20"], ["3", "20"]]


def test_bench_names_what_went_wrong(client):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        unreachable = bench(f"http://127.0.0.1:{deaf.getsockname()[1]}")
    too_long = bench(client.base_url, "--prompt-tokens", "9000")
    for done, cause in (unreachable, "cannot reach"), (too_long, "maximum context length"):
        [line] = done.stderr.splitlines()
        assert done.returncode and cause in line
