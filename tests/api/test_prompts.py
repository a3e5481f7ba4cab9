"""Chat prompts against transformers, and the marks in them."""

import re
from itertools import product

import pytest
import tokenizers
from msgspec.structs import replace
from transformers import PreTrainedTokenizerFast

from candelabra.api.http.transport import parse
from candelabra.api.openai.chat_body import ChatBody
from candelabra.api.prompt.conversation import Conversation, Thinking
from candelabra.api.prompt.model_files import read_model_files
from candelabra.api.prompt.prompts import PromptBuilder
from candelabra.api.prompt.template import ChatTemplate
from candelabra.errors import RequestError
from candelabra.settings import Settings
from testkit.configs.template import CHAT_TEMPLATE
from testkit.small_models.folders import (
    GRANITE,
    SMOLLM,
    THINKING_TEMPLATE,
    agent_tokenizer,
    hub_folder,
    write_folder,
)
from testkit.small_models.trained_conversations import assistant, call, result, tool, user
from tests.api.dialects import body_for
from tests.api.fake import CAPACITY
from tests.qwen_files import TEMPLATES, qwen_template

SYSTEM = {"role": "system", "content": "Be brief."}
USER = user("Is <think> a tag in 田?")
ANSWER = assistant("It has brackets.", "Yes.")
CALL = call(1, "look", z={"é": "<a>", "b": 1}, a=True)
TOOLS = [tool("look", "Sees <all> in 田", z="object", a="boolean")]
TOOL_ROUND = [ANSWER | {"tool_calls": [CALL]}, result(1, "found")]
CONVERSATIONS = [[USER], [SYSTEM, USER], [SYSTEM, USER, ANSWER, USER], [USER, *TOOL_ROUND]]
VARIABLES = [{}, {"enable_thinking": False}, {"enable_thinking": True, "preserve_thinking": True}]


class Model:
    def __init__(self, folder, **settings):
        self.checkpoint = read_model_files(folder, Settings(model="", **settings))
        self.prompter = PromptBuilder(self.checkpoint, CAPACITY)

    def prompt(self, messages, tools=None, **fields):
        body = parse(body_for("chat", messages, tools, **fields), ChatBody)
        return self.prompter.chat(body.conversation(body.messages))

    def text(self, tokens):
        return b"".join(map(self.checkpoint.tokenizer.piece, tokens)).decode()

    def render(self, *conversation, **fields):
        return self.text(self.prompt(*conversation, **fields).tokens)

    def marked(self, *conversation, **fields):
        """The prompt's text up to each mark."""
        prompt = self.prompt(*conversation, **fields)
        return [self.text(prompt.tokens[:mark]) for mark in prompt.marks]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("model"), {"tokenizer.json": agent_tokenizer()})


@pytest.fixture(scope="module")
def oracle(folder):
    return PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|im_end|>")


@pytest.fixture(scope="module", params=["ours", *TEMPLATES])
def qwen(request, folder):
    source = CHAT_TEMPLATE if request.param == "ours" else qwen_template(request.param)
    return Model(folder, chat_template=source)


@pytest.fixture(scope="module")
def granite():
    return Model(hub_folder(GRANITE))


@pytest.mark.parametrize(("name", "tools"), [(SMOLLM, None), (GRANITE, None), (GRANITE, TOOLS)])
def test_hub_models_give_the_tokens_of_transformers(name, tools):
    ours, theirs = Model(hub_folder(name)), PreTrainedTokenizerFast.from_pretrained(hub_folder(name))
    for messages in CONVERSATIONS[:-1]:  # their templates drop past calls
        expected = theirs.apply_chat_template(messages, tools, add_generation_prompt=True, return_dict=False)
        assert ours.prompt(messages, tools).tokens == expected


def test_qwen_templates_give_the_tokens_of_transformers(qwen, oracle):
    options = {"chat_template": qwen.checkpoint.template.source, "return_dict": False}
    for messages, tools, variables in product(CONVERSATIONS, [None, TOOLS], VARIABLES):
        expected = oracle.apply_chat_template(
            messages, tools, add_generation_prompt=True, **options, **variables
        )
        assert qwen.prompt(messages, tools, chat_template_kwargs=variables).tokens == expected
    begun = qwen.prompt([USER, ANSWER], continue_final_message=True)
    assert begun.tokens == oracle.apply_chat_template([USER, ANSWER], continue_final_message=True, **options)
    assert begun.start == "text"


def test_qwen_templates_take_the_histories_that_they_would_refuse(qwen):
    note = {"role": "developer", "content": "Budget: 9"}
    rounds = [[SYSTEM, note, USER, *([*TOOL_ROUND, note] * count)] for count in (1, 2)]
    first, second = (qwen.render(messages, TOOLS, reasoning_effort="high") for messages in rounds)
    assert second.startswith(first) and (second.count("Budget: 9"), second.count("It has brackets.")) == (
        3,
        2,
    )
    assert "<|im_start|>user\n<tool_response>\nfound" in qwen.render([SYSTEM, result(1, "found")])


def test_calls_that_a_template_drops_are_written_in_the_models_syntax(granite):
    written = 'Yes.\n\n<|tool_call|>[{"name": "look", "arguments": {"z": {"é": "<a>", "b": 1}, "a": true}}]'
    prompt = granite.prompt([USER, *TOOL_ROUND], TOOLS)
    assert written in granite.text(prompt.tokens)
    assert prompt.tokens.count(granite.checkpoint.tokenizer.find("<|tool_call|>")) == 2  # one is in its guide


def test_a_template_without_tools_gets_a_guide_to_them():
    text = Model(hub_folder(SMOLLM)).render([SYSTEM, USER, *TOOL_ROUND], TOOLS)
    head, _, rest = text.partition("<|im_end|>")
    assert head.startswith("<|im_start|>system\nBe brief.") and "Sees <all>" in head and "<tool_call>" in head
    assert '<tool_call>\n{"name": "look"' in rest and "found" in rest


def test_a_template_that_knows_only_two_sides_in_turn(folder):
    source = """{% for m in messages %}
    {% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}{% endif %}
    {{- m.content }}|{% endfor %}"""
    render = Model(folder, chat_template=source).render
    assert render([SYSTEM, user("A"), user("B"), ANSWER, result(1, "R"), SYSTEM]) == (
        "Be brief.\n\nA\n\nB|Yes.|<tool_response>\nR\n</tool_response>\n\n<system>\nBe brief.\n</system>|"
    )
    assert render([ANSWER, user("A")]) == "|Yes.|A|"


def test_a_template_with_mistrals_ids_and_llamas_one_call(folder):
    source = """{% for m in messages %}{{ m.content }}
    {%- if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}
    {%- for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}={{ c.id }};{{ c.function.arguments }}
    {%- endfor %}
    {%- if m.role == 'tool' %}={{ m.tool_call_id }};{% endif %}{% endfor %}"""
    render = Model(folder, chat_template=source).render
    assert re.search(r"look=([a-z0-9]{9});.*found=\1;", render([USER, *TOOL_ROUND]))
    assert '[TOOL_CALLS][{"name": "f", ' in render([USER, assistant("", "", call(1, "f"), call(2, "g"))])


def test_a_quoted_token_is_encoded_as_a_tokenizer_without_it_would(granite):
    tokenizer, text = granite.checkpoint.tokenizer, "EOT = '<|end_of_text|>' é <<|end_of_role|>"
    theirs = tokenizers.Tokenizer.from_file(str(hub_folder(GRANITE) / "tokenizer.json"))
    theirs.encode_special_tokens = True
    end = tokenizer.find("<|end_of_text|>")
    tokens, token_at = tokenizer.encode_quoted(f"<|end_of_text|>{tokenizer.quote(text)}<|end_of_text|>a")
    assert tokens == [end, *theirs.encode(text).ids, end, tokenizer.find("a")]
    assert token_at(len("<|end_of_text|>" + text)) == len(tokens) - 2


def test_the_request_overrides_the_servers_template_variables(folder):
    source = "{{ enable_thinking }} {{ reasoning_effort }} {{ other }}{{ messages[0].content }}"
    defaults = {"enable_thinking": False, "other": 1}
    render = Model(folder, chat_template=source, chat_template_kwargs=defaults).render
    assert render([user(".")]) == "False  1."
    assert render([user("")], reasoning_effort="low", chat_template_kwargs={"other": 2}) == "True low 2"
    assert (
        render([user("")], reasoning_effort="low", chat_template_kwargs={"enable_thinking": 0}) == "0 low 1"
    )


def test_a_budget_opens_reasoning_that_the_model_would_open_itself(folder):
    source = "{{ messages[0].content }}:{% if enable_thinking is false %}<think></think>{% endif %}"
    model = Model(folder, chat_template=source)
    assert (model.prompt([USER]).may_think, model.render([user("A")], budget=5)) == (True, "A:<think>\n")
    assert model.prompt([USER], thinking=False, budget=5).budget is None


def test_a_budget_needs_a_token_to_force():
    prompter = Model(hub_folder(SMOLLM), chat_template=THINKING_TEMPLATE).prompter
    conversation = Conversation(messages=[USER], thinking=Thinking(True, "low"))
    assert prompter.chat(conversation).budget is None
    with pytest.raises(RequestError, match="one token"):
        prompter.chat(replace(conversation, thinking=Thinking(True, None, 5)))


def test_the_extensions_of_transformers(oracle):
    source = """{% for m in messages %}
      {% if loop.index > 2 %}{% break %}{% endif %}
      {% generation %}{{ m.tool_calls | default(0) | tojson(indent=1) }}{{ eos_token }}{% endgeneration %}
    {% endfor %}{{ tools is none }} {{ strftime_now('%Y') }}\n"""
    template = ChatTemplate(source, "a test", {"eos_token": oracle.eos_token})
    for messages in CONVERSATIONS:
        expected = oracle.apply_chat_template(messages, chat_template=source, tokenize=False)
        assert template.render(messages, {}, False) == expected


@pytest.mark.parametrize(
    "source", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ 1 / 0 }}"]
)
def test_a_template_that_misbehaves_fails_only_its_request(source):
    with pytest.raises(RequestError):
        ChatTemplate(source, "a test", {}).render([USER], {}, True)


@pytest.mark.parametrize("rest", [[], TOOL_ROUND * 2, [*TOOL_ROUND, result(2, "<|im_end|>")]])
def test_marks_follow_the_system_prompt_and_precede_the_last_turns_reasoning(qwen, rest):
    system = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n"
    turn = f"{USER['content']}<|im_end|>\n<|im_start|>assistant\n"
    history = f"{system}{turn}Yes.<|im_end|>\n<|im_start|>user\n{turn}"
    assert qwen.marked([SYSTEM, USER, ANSWER, USER, *rest]) == [system, history]


def test_tools_alone_earn_a_mark(qwen):
    head, question, _ = qwen.render([USER], TOOLS).partition(USER["content"])
    assert question and "Sees <all>" in head and head.endswith("<|im_end|>\n<|im_start|>user\n")
    assert qwen.marked([USER], TOOLS)[0] == head


def test_a_template_that_rewrites_nothing_needs_no_second_mark(granite):
    (text,) = granite.marked([USER, *TOOL_ROUND], TOOLS)
    assert text.endswith("]<|end_of_text|>\n<|start_of_role|>user<|end_of_role|>")


def test_a_template_that_refuses_the_search_for_marks_still_serves(folder):
    source = "{% if messages | length > 1 %}{{ raise_exception('no') }}{% endif %}{{ messages[0].content }}"
    assert Model(folder, chat_template=source).marked([USER]) == []
