"""Prompts that are cut on request: by tokens as in vLLM, or by turns as in Responses."""

import re

import pytest
import tokenizers
from msgspec.structs import replace
from tokenizers.processors import TemplateProcessing

from candelabra.api.prompt.prompts import PromptBuilder
from candelabra.api.prompt.token_cut import TokenCut
from candelabra.api.prompt.tokenizer import Tokenizer
from testkit.small_models.folders import agent_tokenizer
from testkit.small_models.pictures import content
from testkit.small_models.trained_conversations import assistant, call, result, user
from tests.api.dialects import PATHS, REFUSAL, Answer, Way, body_for
from tests.api.fake import CAPACITY
from tests.api.test_images import URL, see

SYSTEM = {"role": "system", "content": "RULES"}
RESPONSES = Way("responses", False)


def chat_of(rounds):
    pairs = ((user(f"Q{i}." + " one" * 40), assistant("", f"A{i}.")) for i in range(rounds))
    return [SYSTEM, *(turn for pair in pairs for turn in pair), user("LAST")]


def numbers(letter, prompt):
    return [int(number) for number in re.findall(letter + r"(\d+)\.", prompt)]


def test_a_completion_keeps_its_last_tokens_or_its_first(server, http):
    def kept(prompt, **fields):
        http.post("/v1/completions", json={"prompt": prompt} | fields).raise_for_status()
        return server.engine.requests[-1].prompt

    tokens = list(range(100, 500))
    assert kept(tokens, truncate_prompt_tokens=3) == tokens[-3:]
    assert kept(tokens, truncate_prompt_tokens=3, truncation_side="right") == tokens[:3]
    assert kept(tokens[:9], truncate_prompt_tokens=1000) == tokens[:9]
    assert kept(tokens, truncate_prompt_tokens=-1, max_tokens=56) == tokens[-200:]
    assert kept(tokens, truncate_prompt_tokens=-1, max_tokens=None) == tokens[-255:]
    huge = "first" + " one" * 300_000 + " last"  # too long to be tokenized whole
    assert kept(huge, truncate_prompt_tokens=2) == server.tokens(" one last")
    assert kept(huge, truncate_prompt_tokens=2, truncation_side="right") == server.tokens("first one")

    body = {"prompt": "one two three", "truncate_prompt_tokens": 2, "echo": True}
    assert http.post("/v1/completions", json=body).json()["choices"][0]["text"] == " two three"
    for fields in {"truncate_prompt_tokens": 0}, {"truncate_prompt_tokens": -1, "max_tokens": 256}:
        assert (
            http.post("/v1/completions", json=body | fields).json()["error"]["param"]
            == "truncate_prompt_tokens"
        )


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_tokenizers_own_tokens_stay_as_in_its_own_truncation(agent, side):
    theirs = tokenizers.Tokenizer.from_str(agent_tokenizer())
    around = [("<|im_start|>", 1), ("<|im_end|>", 2)]
    theirs.post_processor = TemplateProcessing("<|im_start|> $A <|im_end|>", special_tokens=around)
    files = replace(agent.service.ready()[0], tokenizer=Tokenizer(theirs.to_str()))
    text = "one two<|im_end|> three four"
    for keep in range(3, 9):
        theirs.enable_truncation(keep, direction=side)
        assert (
            PromptBuilder(files, CAPACITY).raw(text, True, TokenCut(keep, side)).tokens
            == theirs.encode(text).ids
        )


def test_a_conversation_is_cut_by_tokens_too(agent, ask):
    agent.say("Hm.</think>Yes.")
    ask(chat_of(3))
    whole = agent.engine.requests[-1].prompt
    answer = ask(chat_of(200), truncate_prompt_tokens=20)
    assert (answer, answer.usage[0]) == (Answer("Hm.", "Yes."), 20)
    assert agent.engine.requests[-1].prompt[-12:] == whole[-12:]
    agent.say("Yes.")  # the tag that opened the reasoning is cut off
    assert ask(chat_of(200), truncate_prompt_tokens=20, truncation_side="right") == Answer("", "Yes.")
    assert agent.engine.requests[-1].prompt == whole[:20]


@pytest.mark.slow
def test_an_image_moves_with_the_cut_and_is_never_cut_itself(tmp_path, http):
    body = body_for("chat", [user("Hello there"), assistant("", "Hi"), user(content("chat", URL))])
    with see(tmp_path) as server:
        url = server.url + PATHS["chat"]
        http.post(url, json=body)
        (whole,) = server.engine.requests
        keep = len(whole.prompt) - whole.images[0][0].start
        http.post(url, json=body | {"truncate_prompt_tokens": keep})
        assert server.engine.requests[1].images[0][0].start == 0
        assert "cut an image" in http.post(url, json=body | {"truncate_prompt_tokens": keep - 1}).text


def test_the_oldest_turns_go_and_the_reply_has_room(agent, ask):
    ask(chat_of(100), truncation="auto")
    prompt, request = agent.prompt(), agent.engine.requests[-1]
    first = numbers("Q", prompt)[0]
    assert first > 0 and numbers("Q", prompt) == numbers("A", prompt) == list(range(first, 100))
    assert "RULES" in prompt and "LAST" in prompt
    assert len(request.prompt) > 2048 and request.max_tokens >= 1024


def test_nothing_goes_from_a_history_that_fits_or_without_being_asked(agent, clients):
    for fields in {"truncation": "auto"}, {"truncate": True}:
        clients.ask(RESPONSES, chat_of(65), limit=9, **fields)
        assert (
            numbers("Q", agent.prompt()) == list(range(65)) and len(agent.engine.requests[-1].prompt) > 3500
        )
    for messages, truncation in (chat_of(100), "disabled"), ([*chat_of(2), user(" one" * 5000)], "auto"):
        with pytest.raises(REFUSAL, match="maximum context length"):
            clients.ask(RESPONSES, messages, truncation=truncation)


def test_a_turn_that_is_too_long_to_count_goes_as_well(agent, clients):
    clients.ask(RESPONSES, [user(" one" * 300_000), assistant("", "Hi"), user("LAST")], truncate=True)
    assert "LAST" in agent.prompt() and "Hi" not in agent.prompt()


def test_an_agent_keeps_its_task_and_no_result_loses_its_call(agent, clients):
    messages = [*chat_of(2), user("TASK")]
    for i in range(60):
        calls = [call(2 * i, "ls", path=f"C{i}."), call(2 * i + 1, "ls")]
        messages += [
            assistant("", "") | {"tool_calls": calls},
            result(2 * i, f"R{i}."),
            result(2 * i + 1, "ok"),
        ]
    clients.ask(RESPONSES, messages, truncation="auto")
    prompt = agent.prompt()
    assert "RULES" in prompt and "TASK" in prompt and "LAST" not in prompt
    assert numbers("C", prompt) == numbers("R", prompt) == list(range(numbers("C", prompt)[0], 60))


def test_a_tools_picture_is_not_taken_for_the_task(agent, clients):
    messages = [user("TASK")]
    for i in range(120):
        calls = assistant("", "") | {"tool_calls": [call(i, "look")]}
        messages += [calls, result(i, f"R{i}."), user(content("chat", URL))]
    clients.ask(Way("chat", False), messages, truncation="auto")
    assert "TASK" in agent.prompt() and 0 not in numbers("R", agent.prompt())


def test_the_start_stays_put_for_several_turns_so_that_the_cache_serves(agent, clients):
    starts = set()
    for rounds in range(100, 108):
        clients.ask(RESPONSES, chat_of(rounds), truncation="auto")
        starts.add(numbers("Q", agent.prompt())[0])
    assert len(starts) <= 2


def test_a_stored_conversation_goes_on_past_the_context(agent, clients):
    agent.say("</think>Yes.")
    previous = None
    for i in range(4):
        text = f"Q{i}." + " one" * 1400
        reply = clients.openai.responses.create(
            model="any", input=text, previous_response_id=previous, truncation="auto"
        )
        previous = reply.id
    assert (reply.truncation, numbers("Q", agent.prompt())) == ("auto", [2, 3])
