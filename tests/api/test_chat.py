"""Chat completions through the official client."""

import random

import pytest
from msgspec.structs import replace
from openai.types.chat import ChatCompletion

from candelabra.comm.messages import Sampling
from tests.api.fake import CAPACITY, EOS, HANG

HELLO = [{"role": "user", "content": "Hello"}]
THINK = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture
def chat(server, client):
    def create(messages=HELLO, stream=False, **fields):
        return client.chat.completions.create(
            model="any", messages=messages, stream=stream, extra_body=fields
        )

    return create


def test_a_plain_reply(server, chat):
    server.say("Hi there")
    reply = ChatCompletion.model_validate(chat(an_unknown_field=1, tools=[], stop=None).to_dict())
    assert (reply.model, reply.choices[0].message.content) == ("scripted", "Hi there")
    assert (reply.choices[0].finish_reason, reply.choices[0].stop_reason) == ("stop", None)
    prompt = len(server.engine.requests[0].prompt)
    assert reply.usage.to_dict() == {
        "prompt_tokens": prompt,
        "completion_tokens": 3,
        "total_tokens": prompt + 3,
        "prompt_tokens_details": {"cached_tokens": 1},
        "completion_tokens_details": {"reasoning_tokens": 0},
        "drafts": {"accepted": 2, "rejected": 4},
    }


def test_a_stream_ends_with_its_finish_and_then_its_usage(server, chat):
    server.say("Hi there")
    *chunks, usage = chat(stream=True, stream_options={"include_usage": True})
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant", None, None, None]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, None, None, "stop"]
    assert (usage.choices, usage.usage.completion_tokens) == ([], 3)
    assert all(chunk.choices for chunk in chat(stream=True))


def test_continuous_usage_stats_count_along(server, chat):
    server.say("Hi there")
    chunks = chat(stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert [chunk.usage.completion_tokens for chunk in chunks] == [0, 1, 2, 3, 3]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_repeats_a_last_message_of_the_assistant(server, chat, stream):
    def text(messages, **fields):
        reply = chat(messages, stream, echo=True, **fields)
        return (
            "".join(c.choices[0].delta.content or "" for c in reply)
            if stream
            else reply.choices[0].message.content
        )

    server.say(" is 7")
    assert text([*HELLO, {"role": "assistant", "content": "It"}], continue_final_message=True) == "It is 7"
    assert text(HELLO) == " is 7"


def test_names_reach_the_model_where_they_tell_speakers_apart(server, chat):
    def said(role, name, content):
        return {"role": role, "name": name, "content": content}

    history = [said("system", "rules", "Be kind"), said("user", "Ann", "Hi"), said("assistant", "Bot", "Yes")]
    chat([*history, said("user", "Bob", "Bye")])
    assert all(
        words in server.prompt() for words in ("rules: Be kind", "Ann: Hi", "assistant\nYes", "Bob: Bye")
    )
    chat([*history, said("assistant", "Critic", "No"), *HELLO])
    assert "Bot: Yes" in server.prompt() and "Critic: No" in server.prompt()


def test_a_refusal_and_the_older_form_of_a_call_reach_the_model(server, chat):
    call = {"role": "assistant", "function_call": {"name": "look", "arguments": '{"at": "Oslo"}'}}
    result = {"role": "function", "name": "look", "content": "snow"}
    chat([*HELLO, call, result, {"role": "assistant", "refusal": "I will not"}, *HELLO])
    assert all(words in server.prompt() for words in ("look", "Oslo", "snow", "I will not"))


def test_messages_reach_the_template(server, chat):
    parts = [{"type": "text", "text": "Order 12"}, {"type": "text", "text": "34 items"}]
    chat(
        [
            {"role": "developer", "content": "Be brief"},
            {"role": "assistant", "content": None},
            {"role": "user", "content": parts},
        ],
        chat_template_kwargs={"enable_thinking": True, "messages": []},
    )
    (request,) = server.engine.requests
    assert request.prompt == server.tokens(
        "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n"
        "<|im_start|>user\nOrder 12\n\n34 items<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )
    assert request.prompt[request.marks[-1] :] == server.tokens("<think>\n")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"temperature": None}, Sampling(temperature=0.6, top_k=20)),
        ({"temperature": 0, "top_k": -1}, Sampling(temperature=0)),
        ({"temperature": 1e-42, "top_k": 10**30, "top_p": 0}, Sampling(temperature=0, top_p=1e-6)),
        (
            {"top_k": 0, "min_p": 0.1, "logit_bias": {"7": -100}, "logprobs": True},
            Sampling(temperature=0.6, min_p=0.1, logit_bias={7: -100}, logprobs=0),
        ),
        (
            {"presence_penalty": 1, "frequency_penalty": -2, "repetition_penalty": 3},
            Sampling(
                temperature=0.6, top_k=20, presence_penalty=1, frequency_penalty=-2, repetition_penalty=3
            ),
        ),
    ],
)
def test_sampling_options_lie_over_the_models_defaults(server, chat, fields, expected):
    chat(**fields)
    assert replace(server.engine.requests[0].sampling, seed=0) == expected


def test_every_choice_has_its_own_seed(server, chat):
    def seeds(seed):
        server.engine.requests.clear()
        assert [choice.index for choice in chat(n=3, seed=seed).choices] == [0, 1, 2]
        return [request.sampling.seed for request in server.engine.requests]

    assert seeds(0) == seeds(0)
    drawn = [seed for given in (0, 1, 10**30, None, None, -1, -1) for seed in seeds(given)]
    assert len(set(drawn)) == len(drawn)
    assert all(-(2**63) <= seed < 2**63 for seed in drawn)


def test_the_context_caps_the_reply(server, chat):
    server.engine.script = [100] * 1000
    for fields in ({}, {"max_tokens": 10**30}):
        reply = chat(**fields)
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (
            CAPACITY.max_model_len,
            "length",
        )
    assert chat(max_tokens=9, max_completion_tokens=2).usage.completion_tokens == 2


def test_a_stop_string_ends_the_work_and_is_never_shown(server, chat):
    server.say("one two three four", end=HANG)
    choices = [chunk.choices[0] for chunk in chat(stream=True, stop=["o thr", "ne x"])]
    assert [choice.delta.content for choice in choices] == ["", "o", "ne tw", None]
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", "o thr")


def test_the_start_of_a_stop_string_is_released_at_the_end(server, chat):
    server.say("one two")
    assert chat(stop="two three").choices[0].message.content == "one two"


def test_ignore_eos_leaves_the_requests_own_stop_tokens(server, chat):
    one, two, three = server.tokens("one two three")
    server.engine.script = [one, EOS, two, three, one]
    reply = chat(ignore_eos=True, stop_token_ids=[three], return_token_ids=True)
    (choice,) = reply.choices
    assert (choice.message.content, choice.stop_reason) == ("one two", three)
    assert choice.token_ids == [one, EOS, two, three]
    assert reply.prompt_token_ids == server.engine.requests[0].prompt
    shown = chat(ignore_eos=True, max_tokens=2, skip_special_tokens=False)
    assert shown.choices[0].message.content == "one<|im_end|>"


@pytest.mark.parametrize(
    ("fields", "output", "reasoning", "content"),
    [
        (THINK, "Hmm.\n</think>\n\nYes.", "Hmm.", "Yes."),
        (THINK, "Cut off </thi", "Cut off </thi", ""),
        ({}, "<think>\nHmm.\n</think>\n\nYes.", "Hmm.", "Yes."),
        ({}, "Write <think> or </think>.", None, "Write <think> or </think>."),
    ],
)
def test_reasoning_is_split_from_content(server, chat, fields, output, reasoning, content):
    server.say(output)
    message = chat([{"role": "user", "content": "<think>"}], **fields).choices[0].message
    assert (message.to_dict().get("reasoning_content"), message.content) == (reasoning, content)


def test_characters_split_over_tokens_arrive_whole(server, chat):
    text = "🦩 𠮷田 ë"
    server.engine.script = [*server.one_byte_a_token(f"{text}</think>{text}"), EOS]
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chat(stream=True, **THINK)]
    for field in ("reasoning_content", "content"):
        assert [delta[field] for delta in deltas if delta.get(field)] == list(text)
    cut_off = chat(max_tokens=2, logprobs=True).choices[0]
    assert cut_off.message.content == ""
    assert [(entry.token, entry.bytes) for entry in cut_off.logprobs.content] == [
        ("bytes:\\xf0", [0xF0]),
        ("bytes:\\x9f", [0x9F]),
    ]


def test_logprobs(server, chat):
    server.say("Hi")
    token = server.engine.script[0]
    first, _ = chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert (first.token, first.logprob) == ("Hi", -token / 1024)
    assert [top.logprob for top in first.top_logprobs] == [-token / 1024, -(token + 1) / 1024]


def test_a_stream_adds_up_to_the_plain_reply(server, client):
    words = ["<think>", "</think>", "\n", " one", " two", "🦩", "<|im_start|>"]

    def script(request):
        rng = random.Random(request.sampling.seed)
        return [*server.tokens("".join(rng.choices(words, k=rng.randrange(10)))), EOS]

    def essence(choice):
        fields = choice.to_dict()
        message = fields["message"]
        return message["content"], message.get("reasoning_content"), choice.finish_reason, choice.logprobs

    server.engine.script = script
    rng = random.Random(0)
    for seed in range(12):
        options = {"model": "any", "messages": HELLO, "n": 3, "seed": seed, "logprobs": True}
        options |= {"stop": rng.sample(["e t", "\n\n", "🦩 "], 1), "extra_body": rng.choice([THINK, {}])}
        plain = client.chat.completions.create(**options)
        with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            streamed = stream.get_final_completion()
        assert list(map(essence, streamed.choices)) == list(map(essence, plain.choices))
        assert streamed.usage == plain.usage
