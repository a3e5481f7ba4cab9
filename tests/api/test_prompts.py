"""Chat prompts against transformers, and the marks in them."""

import pytest
from transformers import PreTrainedTokenizerFast

from candelabra.api.checkpoint import read_checkpoint
from candelabra.api.prompts import Prompter
from candelabra.api.template import ChatTemplate
from candelabra.errors import RequestError
from tests.api.fake import CAPACITY
from tests.api.folders import CHECKPOINTS, GRANITE, SMOLLM, hub_folder, write_folder

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Is <think> a tag in 田?"}
ANSWER = {"role": "assistant", "content": "Yes.", "reasoning_content": "It has brackets."}
CALL = {"type": "function", "function": {"name": "look", "arguments": {"z": {"é": "<a>", "b": 1}, "a": True}}}
TOOL_ROUND = [ANSWER | {"tool_calls": [CALL]}, {"role": "tool", "content": "found"}]
CONVERSATIONS = [[USER], [SYSTEM, USER], [SYSTEM, USER, ANSWER, USER], [USER, *TOOL_ROUND]]
VARIABLES = [{}, {"enable_thinking": False}, {"enable_thinking": True, "preserve_thinking": True}]


@pytest.fixture(scope="module")
def oracle():
    return PreTrainedTokenizerFast.from_pretrained(hub_folder(SMOLLM))


def shared_template(name):
    if not (CHECKPOINTS / name).exists():
        pytest.skip(f"{CHECKPOINTS / name} is absent")
    return (CHECKPOINTS / name / "chat_template.jinja").read_text("utf-8")


@pytest.mark.parametrize("name", [SMOLLM, GRANITE])
def test_hub_models_give_the_tokens_of_transformers(name):
    prompter = Prompter(read_checkpoint(hub_folder(name)), CAPACITY)
    theirs = PreTrainedTokenizerFast.from_pretrained(hub_folder(name))
    for messages in CONVERSATIONS:
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert prompter.chat(messages, {}).tokens == expected


def assert_renders_alike(source, oracle):
    template = ChatTemplate(source, "a test", {"eos_token": oracle.eos_token})
    for messages in CONVERSATIONS:
        for variables in VARIABLES:
            assert template.render(messages, variables, True) == oracle.apply_chat_template(
                messages, chat_template=source, tokenize=False, add_generation_prompt=True, **variables
            )


@pytest.mark.parametrize("name", ["Qwen3.5-0.8B", "Qwen3.5-35B-A3B-GPTQ-Int4", "Qwen3.6-27B-FP8"])
def test_qwen_templates_render_as_in_transformers(name, oracle):
    assert_renders_alike(shared_template(name), oracle)


def test_the_extensions_of_transformers(oracle):
    source = """{% for m in messages %}
      {% if loop.index > 2 %}{% break %}{% endif %}
      {% generation %}{{ m.tool_calls | default(0) | tojson(indent=1) }}{{ eos_token }}{% endgeneration %}
    {% endfor %}{{ tools is none }} {{ strftime_now('%Y') }}\n"""
    assert_renders_alike(source, oracle)


@pytest.mark.parametrize(
    "source", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ 1 / 0 }}"]
)
def test_a_template_that_misbehaves_fails_only_its_request(source):
    with pytest.raises(RequestError):
        ChatTemplate(source, "a test", {}).render([USER], {}, True)


def marked(folder, messages):
    """The prompt's text up to each mark."""
    checkpoint = read_checkpoint(folder)
    prompt = Prompter(checkpoint, CAPACITY).chat(messages, {})
    return [b"".join(map(checkpoint.tokenizer.piece, prompt.tokens[:mark])).decode() for mark in prompt.marks]


@pytest.mark.parametrize("rest", [[], TOOL_ROUND * 2])
def test_marks_follow_the_system_prompt_and_precede_the_last_turns_reasoning(tmp_path, rest):
    folder = write_folder(tmp_path, {"chat_template.jinja": shared_template("Qwen3.5-35B-A3B")})
    system = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n"
    turn = f"{USER['content']}<|im_end|>\n<|im_start|>assistant\n"
    history = f"{system}{turn}Yes.<|im_end|>\n<|im_start|>user\n{turn}"
    assert marked(folder, [SYSTEM, USER, ANSWER, USER, *rest]) == [system, history]


@pytest.mark.parametrize("messages", [[USER], [USER, *TOOL_ROUND]])
def test_without_reasoning_the_mark_follows_the_last_message(messages):
    (text,) = marked(hub_folder(GRANITE), messages)
    assert text.endswith(messages[-1]["content"] + "<|end_of_text|>\n")


def test_a_template_that_refuses_the_search_for_marks_still_serves(tmp_path):
    source = "{% if not add_generation_prompt %}{{ raise_exception('no') }}{% endif %}Hello"
    assert marked(write_folder(tmp_path, {"chat_template.jinja": source}), [SYSTEM, USER]) == []
