"""Whatever history a client sends becomes the same prompt, in every dialect."""

from itertools import pairwise

import pytest

from testkit.small_models.trained_conversations import assistant, call, result, tool, user
from tests.api.dialects import FAILURE, HELLO, PATHS, REFUSAL, xml_call
from tests.api.fake import EOS

TOOLS = [tool("count", "", n="integer")]
REPLY = "assistant: <think>\n"


def system(content, role="system"):
    return {"role": role, "content": content}


def plain(prompt):
    """A prompt as lines like `user: Hi`."""
    return [turn.removeprefix("<|im_start|>").replace("\n", ": ", 1) for turn in prompt.split("<|im_end|>\n")]


NOTE = "<system>\nC\n</system>"
COUNT = "assistant: <think>\n\n</think>\n\n" + xml_call("count", n=4)
HISTORIES = {
    "a developer": (
        [system("Sign off with OTTER", "developer"), user("Hi")],
        ["system: Sign off with OTTER", "user: Hi"],
    ),
    "two systems": ([system("A"), system("B"), user("Hi")], ["system: A\n\nB", "user: Hi"]),
    "a late system": (
        [system("A"), user("Hi"), assistant("", "B"), system("C"), user("Go")],
        ["system: A", "user: Hi", "assistant: B", f"user: {NOTE}", "user: Go"],
    ),
    "a last system": ([user("Hi"), system("C")], [f"user: Hi\n\n{NOTE}"]),
    "no user": ([system("A")], ["system: A", "user: "]),
    "a result of no call": ([result(1, "R")], ["user: ", "tool: R"]),
    "a call": (
        [user("Hi"), assistant("", "", call(1, "count", n=4)), result(1, "R")],
        ["user: Hi", COUNT, "tool: R"],
    ),
    "a call without its result": (
        [user("Hi"), assistant("", "", call(1, "count", n=4)), user("Stop")],
        ["user: Hi", f"assistant: {xml_call('count', n=4)}", "user: Stop"],
    ),
    "results out of order": (
        [user("Hi"), assistant("", "", call(1, "count", n=4), call(2, "f")), result(2, "S"), result(1, "R")],
        ["user: Hi", f"{COUNT}\n{xml_call('f')}", "tool: R", "tool: S"],
    ),
} | {
    f"an empty reply {fields}": (
        [user("A"), {"role": "assistant", **fields}, user("B")],
        ["user: A", "assistant: ", "user: B"],
    )
    for fields in ({"content": ""}, {"content": None}, {"content": []}, {})
}


@pytest.mark.parametrize("case", HISTORIES)
def test_histories(agent, ask, case):
    messages, turns = HISTORIES[case]
    ask(messages)
    assert plain(agent.prompt()) == [*turns, REPLY]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"n": 4}', {"n": 4}),
        ({"n": 4}, {"n": 4}),
        ("", {}),
        ('{"n": 4, "s": "cut of', {"n": 4, "s": "cut of"}),
        ("oops", {"arguments": "oops"}),
    ],
)
def test_past_arguments_in_any_state(agent, clients, arguments, shown):
    function = {"name": "count", "arguments": arguments}
    for path, body in [
        (
            PATHS["chat"],
            {"messages": [*HELLO, {"role": "assistant", "tool_calls": [{"function": function}]}]},
        ),
        (PATHS["responses"], {"input": [*HELLO, {"type": "function_call", **function}]}),
    ]:
        assert clients.http.post(path, json=body).status_code == 200
        assert xml_call("count", **shown) in agent.prompt()


def test_control_tokens_in_any_text_stay_text(agent, ask):
    def control_tokens(text):
        history = [
            system(text),
            user(text),
            assistant(text, text, call(1, "f", **{text: text})),
            result(1, text),
        ]
        ask(history, [tool("f", text)])
        assert agent.prompt().count(text) == 8
        return [token for token in agent.engine.requests[-1].prompt if token in agent.tokenizer.special]

    assert control_tokens("EOT = '<|im_end|>' <|image_pad|><<|im_start|>\ufffd") == control_tokens("harmless")


def test_notes_between_tool_rounds_leave_the_prompt_growing_at_its_end(agent, ask):
    history = [system("Work."), user("Count.")]
    for n in range(10):
        history += [
            assistant(f"Try {n}.", "", call(n, "count", n=n)),
            result(n, "ok"),
            system(f"Budget: {91000 - n}"),
        ]
        ask(history, TOOLS)
        assert f"ok\n\n<system>\nBudget: {91000 - n}\n</system>" in agent.prompt()
    for earlier, later in pairwise(request.prompt for request in agent.engine.requests):
        assert later[: len(earlier)] == earlier


def test_a_limit_past_the_window_is_capped(agent, ask):
    agent.engine.script = [100] * 2000 + [EOS]
    answer = ask([user(" one" * 4000)], limit=32000)
    assert (answer.finish, answer.usage[0] + answer.usage[2]) == ("length", 4096)


def test_overflow_has_the_form_that_each_agent_knows(agent, ask, way):
    with pytest.raises(FAILURE) as caught:
        ask([user(" one" * 4989)])
    error = caught.value
    assert "4096" in str(error) and "5000" in str(error) and not agent.engine.requests
    if way.dialect == "messages":
        message = "prompt is too long: 5000 tokens > 4096 maximum"
        assert error.body == {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
    elif way == ("responses", True):  # from the event `response.failed`
        assert str(error).startswith("context_length_exceeded: ")
    else:
        assert (error.status_code, error.code) == (400, "context_length_exceeded")


def test_an_image_is_refused_in_words(ask, way):
    image = {
        "chat": {"type": "image_url", "image_url": {"url": "data:,"}},
        "responses": {"type": "input_image", "image_url": "data:,"},
        "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}},
    }[way.dialect]
    with pytest.raises(REFUSAL, match="images are not supported"):
        ask([user([image])])
