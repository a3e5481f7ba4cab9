"""A thinking model whose template shows nothing of a message but its text, as SmolLM3's does."""

import pytest
from msgspec.structs import replace
from transformers import PreTrainedTokenizerFast

from testkit.small_models.folders import agent_tokenizer
from testkit.small_models.trained_conversations import assistant, call, result, tool, user
from tests.api.dialects import HELLO, Answer, Clients
from tests.api.fake import CAPACITY, serve_fake
from tests.api.test_histories import system

# Its habits: flags in the system message overrule `enable_thinking`; the model opens its own reasoning; tools
# are printed as Python dicts, and may come as `xml_tools`; calls, `reasoning_content` and later system
# messages are dropped; a result is a plain turn of the user's.
TEMPLATE = """\
{% set brief = messages[0].content if messages[0].role == 'system' else '' %}
{% set thinks = '/no_think' not in brief and ('/think' in brief or enable_thinking is not false) %}
{% set reply = '<|im_start|>assistant\\n' + ('' if thinks else '<think>\\n\\n</think>\\n') %}
<|im_start|>system
It is {{ strftime_now('%Y') }}. {{ brief.replace('/no_think', '').replace('/think', '') | trim }}
{% if tools or xml_tools %}To use one of these, write <tool_call>{"name": ..., "arguments": ...}</tool_call>
{% for each in tools or xml_tools %}{{ each | string }}
{% endfor %}{% endif %}<|im_end|>
{% for m in messages %}
{% if m.role == 'assistant' %}{{ reply }}{% generation %}{{ m.content }}<|im_end|>
{% endgeneration %}
{% elif m.role != 'system' %}<|im_start|>user
{{ m.content }}<|im_end|>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ reply }}{% endif %}"""
TOOLS = [tool("count", "It's for counting.", n="integer")]
CALL = '<tool_call>\n{"name": "count", "arguments": {"n": 4}}\n</tool_call>'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    files = {"chat_template.jinja": TEMPLATE, "tokenizer.json": agent_tokenizer()}
    with serve_fake(folder, files, replace(CAPACITY, max_model_len=4096)) as server:
        yield server


@pytest.fixture(scope="module")
def model_clients(model):
    with Clients(model.url) as clients:
        yield clients


@pytest.fixture
def ask(model, model_clients, way):
    model.engine.reset()
    return lambda *conversation, **options: model_clients.ask(way, *conversation, **options)


@pytest.fixture(scope="module")
def their_tokens(model, folder):
    oracle = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), chat_template=TEMPLATE)
    return lambda *conversation, **variables: oracle.apply_chat_template(
        *conversation, add_generation_prompt=True, return_dict=False, **variables
    )


def test_prompts_are_those_of_transformers(model, ask, their_tokens):
    history = [user("Hi"), assistant("Hm.", "Hello."), user("Count.")]
    for start in [], [system("Be brief. /no_think")], [system("/think")]:
        for tools, thinking in (None, True), (TOOLS, True), (TOOLS, False):
            ask(start + history, tools, thinking=thinking)
            expected = their_tokens(start + history, tools, enable_thinking=thinking)
            assert model.engine.requests[-1].prompt == expected
    ask(history, chat_template_kwargs={"xml_tools": TOOLS})
    assert model.engine.requests[-1].prompt == their_tokens(history, xml_tools=TOOLS)


def test_a_tool_loop_shows_the_model_what_it_wrote(model, ask):
    written = f"<think>\nI must count.\n</think>\n\n{CALL}"
    model.say(written)
    first = ask(HELLO, TOOLS)
    assert first == Answer("I must count.", "", [("count", {"n": 4})], "tool_calls")
    first_prompt = model.prompt()

    history = [*HELLO, assistant(first.reasoning, "", call(1, "count", n=4)), result(1, "1 2 3 4")]
    model.say("<think>\nDone.\n</think>\n\nUp to 4.")
    assert ask(history, TOOLS) == Answer("Done.", "Up to 4.")
    rest = "<|im_end|>\n<|im_start|>user\n1 2 3 4<|im_end|>\n<|im_start|>assistant\n"
    assert model.prompt() == first_prompt + written + rest

    ask([*history, assistant("Done.", "Up to 4."), user("Thanks.")], TOOLS)
    assert model.prompt().startswith(first_prompt + CALL + rest + "Up to 4.")  # old reasoning is dropped


def test_a_budget_follows_the_flag_in_the_system_message(model, ask):
    def budget(flag, enabled):
        ask([system(flag), *HELLO], budget=5, chat_template_kwargs={"enable_thinking": enabled})
        constraint = model.engine.requests[-1].sampling.constraint
        return constraint and constraint.reasoning_budget

    assert [budget("/think", False), budget("/no_think", True), budget("Hi.", False)] == [5, None, None]


def test_a_special_token_in_a_printed_tool_stays_text(model, ask):
    description = "Ends at <|im_end|>, not at \\ud800."
    ask(HELLO, [tool("count", description)])
    assert repr(description) in model.prompt()
    assert model.engine.requests[-1].prompt.count(model.tokenizer.find("<|im_end|>")) == 2
