"""What a model writes reaches the client alike in every dialect, streamed or not."""

import json
import random

import pytest

from testkit.small_models.trained_conversations import assistant, call, result, tool
from tests.api.dialects import HELLO, REFUSAL, WAYS, Answer, function, xml_call
from tests.api.fake import EOS, HANG

TYPED = {
    "type": "object",
    "properties": {
        "depth": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "zip": {"type": ["string", "null"]},
        "box": {"$ref": "#/$defs/Box"},
        "dry": {"type": "boolean"},
        "body": {"type": "string"},
    },
    "$defs": {"Box": {"type": "object"}},
}
TOOLS = [
    tool("stat", "", path="string"),
    tool("edit", "", old="string", new="string"),
    function("pack", TYPED),
]
A, B, C = (xml_call("stat", path=path) for path in "abc")
STAT_A, STAT_B, STAT_C = (("stat", {"path": path}) for path in "abc")
END = "\n</think>\n\n"
TALK = "Their format uses <tool_call> and <function=stat> tags."


def called(reasoning, text, *calls):
    return Answer(reasoning, text, list(calls), "tool_calls")


OUTPUTS = {
    "a call in reasoning that never closes": (f"Need the log.\n{A}", called("Need the log.", "", STAT_A)),
    "calls in reasoning that then closes": (f"Hm.\n{A}\n{B}\n</think>\n", called("Hm.", "", STAT_A, STAT_B)),
    "a call that is only weighed": (f"{A}\nNo, not that.{END}Done.", Answer(f"{A}\nNo, not that.", "Done.")),
    "a call drafted and then made": (f"{A}{END}{A}", called(A, "", STAT_A)),
    "a draft broken off": (f"{A[:-40]} no{END}Done.", Answer(f"{A[:-40]} no", "Done.")),
    "a draft broken off in a value": (f"{A[:-38]} no{END}Done.", Answer(f"{A[:-38]} no", "Done.")),
    "markup talked about in reasoning": (f"{TALK}{END}It is XML.", Answer(TALK, "It is XML.")),
    "markup talked about in the text": (f"Hm.{END}{TALK}", Answer("Hm.", TALK)),
    "types from the schema": (
        END + xml_call("pack", depth=3, zip="01234", box='{"w": 2}', dry=True, body='{"a":1}'),
        called(
            "", "", ("pack", {"depth": 3, "zip": "01234", "box": {"w": 2}, "dry": True, "body": '{"a":1}'})
        ),
    ),
    "nulls, and a value of the wrong type": (
        END + xml_call("pack", depth="len('ab')", zip=None, dry="false", body=None),
        called("", "", ("pack", {"depth": "len('ab')", "zip": None, "dry": False, "body": "None"})),
    ),
    "whitespace is data": (
        END + xml_call("edit", old="\t  total += n\n", new="\n\n "),
        called("", "", ("edit", {"old": "\t  total += n\n", "new": "\n\n "})),
    ),
    "parallel calls after text": (
        f"Hm.{END}Let me look.\n\n{A}\n{B}\n{C}",
        called("Hm.", "Let me look.", STAT_A, STAT_B, STAT_C),
    ),
    "text around a call": (f"{END}One.\n\n{A}\nTwo.", called("", "One.\n\nTwo.", STAT_A)),
    "no arguments, to no such tool": (END + xml_call("other"), called("", "", ("other", {}))),
    "nothing at all": ("", Answer()),
}


@pytest.mark.parametrize("case", OUTPUTS)
def test_outputs(agent, ask, case):
    output, expected = OUTPUTS[case]
    agent.say(output)
    answer = ask(HELLO, TOOLS)
    assert answer == expected
    assert len(set(answer.ids)) == len(expected.calls)
    assert answer.usage == (len(agent.engine.requests[0].prompt), 1, len(agent.engine.script))


def test_with_thinking_off_the_reply_starts_in_its_text(agent, ask):
    agent.say(f"Sure.\n\n{A}")
    assert ask(HELLO, TOOLS, thinking=False) == called("", "Sure.", STAT_A)
    assert agent.prompt().endswith("<think>\n\n</think>\n\n")


def test_a_parsed_call_renders_as_it_was_written(agent, ask):
    agent.say(output := f"Hm.{END}Fixing.\n\n" + xml_call("edit", old="\t  total += n\n", new='"é\\'))
    answer = ask(HELLO, TOOLS)
    prompt, ((name, arguments),) = agent.prompt(), answer.calls
    ask(
        [*HELLO, assistant(answer.reasoning, answer.text, call(1, name, **arguments)), result(1, "ok")], TOOLS
    )
    assert agent.prompt().startswith(f"{prompt}{output}<|im_end|>")


def test_a_long_argument_streams(agent, ask, way):
    text = "".join(f'say("{line}")\n' for line in range(400))
    agent.say(END + xml_call("edit", new=text))
    answer = ask(HELLO, TOOLS)
    assert answer.calls == [("edit", {"new": text})]
    if way.stream:
        assert json.loads("".join(answer.fragments)) == {"new": text}
        assert max(map(len, answer.fragments)) < 20


def test_a_chat_stream_names_each_call_once_and_first(agent, clients):
    agent.say(f"{END}{A}\n{B}\n{C}")
    chunks = clients.openai.chat.completions.create(model="any", messages=HELLO, tools=TOOLS, stream=True)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    for index in range(3):
        first, *rest = (delta for delta in deltas if delta.index == index)
        assert first.id and first.function.name == "stat" and "path" not in first.function.arguments
        assert rest and not any(delta.id or delta.function.name for delta in rest)


def test_characters_split_over_tokens_arrive_whole(agent, ask):
    text = "🦩 𠮷田 ë"
    agent.engine.script = [
        *agent.one_byte_a_token(f"{text}{END}{text}\n\n{xml_call('stat', path=text)}"),
        EOS,
    ]
    assert ask(HELLO, TOOLS) == called(text, text, ("stat", {"path": text}))


@pytest.mark.parametrize("before", [f"Hm.{END}", "Hm.\n"])
def test_a_call_cut_off_anywhere_leaks_no_markup_and_does_not_pass_for_whole(agent, ask, way, before):
    head, whole = agent.tokens(before), {"old": "x y", "new": "z"}
    agent.engine.script = tokens = [*head, *agent.tokens(xml_call("edit", **whole))]
    for limit in range(len(head) + 1, len(tokens), 2):
        answer = ask(HELLO, TOOLS, limit=limit)
        assert (answer.reasoning, answer.text, answer.finish) == ("Hm.", "", "length")
        assert answer.calls in ([], [("edit", whole)], *[[("edit", None)]] * (way == ("chat", True)))


def test_without_tools_or_with_none_allowed_markup_is_text(agent, ask):
    agent.say(END + A)
    assert ask(HELLO) == ask(HELLO, TOOLS, choice="none") == Answer("", A)
    assert '"stat"' in agent.prompt()
    assert agent.engine.requests[-1].sampling.logit_bias == {agent.tokenizer.find("<tool_call>"): -100}


def test_a_second_call_ends_the_reply_if_only_one_is_wanted(agent, ask):
    agent.say(f"{END}{A}\n{B}", end=HANG)
    assert ask(HELLO, TOOLS, parallel=False) == called("", "", STAT_A)


@pytest.mark.parametrize(("tools", "choice"), [(None, "required"), (TOOLS, "absent")])
def test_a_call_that_cannot_be_made_is_refused(ask, tools, choice):
    with pytest.raises(REFUSAL, match="tool_choice"):
        ask(HELLO, tools, choice=choice)


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 200), marks=pytest.mark.slow)])
def test_all_ways_agree_on_any_output_and_limit(agent, clients, seeds):
    words = [
        A,
        B[:28],
        B[28:],
        xml_call("pack", depth=1, zip="é"),
        "</think>",
        "<tool_call>",
        "\n",
        "a ",
        "🦩",
    ]
    for seed in seeds:
        rng = random.Random(seed)
        output = "".join(rng.choices(words, k=rng.randrange(8)))
        agent.engine.script = [*rng.choice([agent.tokens, agent.one_byte_a_token])(output), EOS]
        options = {"thinking": rng.random() < 0.5, "limit": rng.randrange(1, 2 * len(agent.engine.script))}
        answers = [clients.ask(way, HELLO, TOOLS, **options) for way in WAYS]
        # Only a chat stream cannot take back a call that it has begun. Its arguments are then no JSON.
        answers[1].calls = [call for call in answers[1].calls if call[1] is not None]
        assert all((answer, answer.usage) == (answers[0], answers[0].usage) for answer in answers), seed
