"""What a checkpoint's small files say holds in the running server."""

import json

import pytest
import torch
import transformers

from testkit.server import accuracy
from testkit.server.process import HTTP, serve
from testkit.small_models import small
from testkit.small_models.folders import AGENT_TEMPLATE
from tests.pretrained.test_tokenizers import HINDI, sentencepiece_model

PROMPT, LENGTH = [5, 6, 7], 12
GREEDY = {"temperature": 0, "return_token_ids": True}
SHOW = "{% for m in messages %}{{ m.content }}{% endfor %}"
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def generate(folder, **options):
    return small.load_oracle(folder).generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Llama with only a tokenizer.model, whose generation config forbids what it would rather say."""
    folder = small.plain(tmp_path_factory.mktemp("model"), "llama", eos_token_id=2).folder
    config = (folder / "config.json").read_text()
    (folder / "tokenizer.json").unlink()
    sentencepiece_model(folder)
    (folder / "config.json").write_text(config)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("Tools: " + AGENT_TEMPLATE)
    (folder / "chat_template.jinja").write_text("Talk: " + SHOW)

    entries = {"max_new_tokens": LENGTH, "eos_token_id": 2}
    entries["suppress_tokens"] = generate(folder, **entries)[:1]
    entries["bad_words_ids"] = [[PROMPT[-1], generate(folder, **entries)[0]]]  # it begins in the prompt
    entries["bad_words_ids"].append(generate(folder, **entries)[3:6])
    (folder / "generation_config.json").write_text(json.dumps(entries))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    stop = json.dumps({"stop_strings": ["world"]})
    with serve(folder, "--cpu-kernels", "reference", "--override-generation-config", stop) as server:
        yield server


def chat(server, **fields):
    body = {"messages": [{"role": "user", "content": "Hello"}], **fields}
    return HTTP.post(f"{server.url}/v1/chat/completions", json=body).json()


def test_a_reply_is_the_one_that_transformers_generates(server, folder):
    [choice] = server.complete(PROMPT, max_tokens=None, ignore_eos=True, **GREEDY)["choices"]
    assert choice["token_ids"] == generate(folder)
    assert len(choice["token_ids"]) == LENGTH


def test_a_request_may_ask_for_more_tokens_than_the_checkpoints_default(server):
    assert chat(server, max_tokens=20, ignore_eos=True)["usage"]["completion_tokens"] == 20


def test_a_stop_string_ends_the_reply_and_a_first_space_is_kept(server):
    [choice] = chat(server, guided_choice=[" Hello world's"], max_tokens=30)["choices"]
    assert (choice["message"]["content"], choice["stop_reason"]) == (" Hello ", "world")


@pytest.mark.parametrize("tools", [None, [TOOL]])
def test_the_tokenizer_and_the_named_template_are_those_of_transformers(server, folder, tools):
    messages = [{"role": "user", "content": HINDI}]
    ours = HTTP.post(f"{server.url}/tokenize", json={"messages": messages, "tools": tools}).json()["tokens"]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    wanted = theirs.apply_chat_template(messages, tools, add_generation_prompt=True, return_dict=False)
    assert theirs.decode(ours).startswith("Tools: " if tools else "Talk: ")
    assert ours == wanted


@pytest.mark.slow
def test_a_trained_head_and_yarn_added_by_hand_hold(tmp_path):
    model = small.plain(tmp_path, "llama", rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    small.edit_config(tmp_path, lambda config: config.update(tie_word_embeddings=True, rope_scaling=yarn))
    with serve(tmp_path) as server:
        accuracy.check(accuracy.run(server, accuracy.random_prompt(110)), model.oracle(), "edited by hand")
