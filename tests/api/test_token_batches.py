"""A reply is the same, however many tokens the engine hands over at a time."""

import pytest

from testkit.small_models.trained_conversations import tool
from tests.api.dialects import FAILURE, HELLO, xml_call
from tests.api.fake import FAIL

WRITE = tool("write", "", path="string")
REPLY = f"Let me think.\n</think>\n\nVoilà 🕯, I will write it.\n{xml_call('write', path='notes.txt')}"


def test_reasoning_text_and_calls(agent, ask):
    agent.say(REPLY)
    one_by_one = ask(HELLO, [WRITE])
    assert one_by_one.reasoning and one_by_one.text and one_by_one.calls
    for agent.engine.tokens_at_once in 2, 5, 100:
        answer = ask(HELLO, [WRITE])
        assert (answer, answer.usage) == (one_by_one, one_by_one.usage)


def test_a_failure_that_comes_with_tokens_is_reported(agent, ask):
    agent.say("Well", end=FAIL)
    agent.engine.tokens_at_once = 100
    with pytest.raises(FAILURE):
        ask(HELLO)


@pytest.mark.parametrize("stop", [None, "ee fo"])
def test_ids_and_logprobs_end_at_the_same_token(server, client, stop):
    def stream():
        options = {"logprobs": 2, "echo": True, "extra_body": {"return_token_ids": True}}
        chunks = client.completions.create(model="", prompt="Count:", stop=stop, stream=True, **options)
        return [chunk.choices[0].to_dict() for chunk in chunks]

    def total(choices):
        scores = [each for choice in choices for each in zip(*choice["logprobs"].values(), strict=True)]
        ids = [token for choice in choices for token in choice["token_ids"]]
        return "".join(choice["text"] for choice in choices), ids, scores, choices[-1]["finish_reason"]

    server.say(" one two three four five six")
    one_by_one = stream()
    server.engine.tokens_at_once = 100
    at_once = stream()
    assert total(at_once) == total(one_by_one)
    assert len(at_once) == 2 < len(one_by_one)  # the echo, and the reply


def test_no_chunk_mixes_reasoning_and_text(agent, clients):
    agent.say("Let me think.</think>Yes, it is.")
    agent.engine.tokens_at_once = 100
    chunks = clients.openai.chat.completions.create(model="", messages=HELLO, stream=True)
    deltas = [delta for chunk in chunks if (delta := chunk.choices[0].delta.to_dict())]
    reasoning = dict.fromkeys(["reasoning_content", "reasoning"], "Let me think.")
    assert deltas[1:] == [reasoning, {"content": "Yes, it is."}]
