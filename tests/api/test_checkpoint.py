"""Reading a model's folder."""

import pytest
from tokenizers import Tokenizer, models

from candelabra.api.prompt.conversation import Conversation
from candelabra.api.prompt.model_files import read_model_files
from candelabra.api.prompt.prompts import PromptBuilder
from candelabra.comm.messages import Sampling
from candelabra.errors import CandelabraError, RequestError
from candelabra.settings import Settings
from testkit.small_models.folders import agent_tokenizer, write_folder
from tests.api.fake import CAPACITY

TINY_TOKENIZER = Tokenizer(models.WordLevel({"a": 0, "</s>": 1, "b": 2}, "a")).to_str()
SHOW = "{% for m in messages %}{{ m.content }}{% endfor %}"
RIGHT = "right" + SHOW
CONFIG = {"model_type": "mistral"}  # its tokenizer.json is taken as it is


@pytest.fixture
def read(tmp_path):
    def read(files, **settings):
        folder = write_folder(tmp_path, {"tokenizer.json": TINY_TOKENIZER, "config.json": CONFIG} | files)
        return read_model_files(folder, Settings(model="", **settings))

    return read


def test_stop_tokens_come_from_every_file(read):
    files = {
        "config.json": {"model_type": "qwen3_5", "eos_token_id": 0, "text_config": {"eos_token_id": [7]}},
        "tokenizer.json": agent_tokenizer(),
        "generation_config.json": {"eos_token_id": [8, 9]},
        "tokenizer_config.json": {"eos_token": "<|im_start|>"},
    }
    assert read(files).defaults.stop_tokens == {0, 1, 7, 8, 9}


def test_the_end_token_of_another_vocabulary_stops_nothing(read):
    assert read({}).defaults.stop_tokens == set()  # to transformers, this config's default is token 2


@pytest.mark.parametrize(
    ("config", "defaults"),
    [
        (None, Sampling()),
        ({"top_k": 20, "top_p": 0.95, "min_p": None}, Sampling(top_k=20, top_p=0.95)),
        ({"do_sample": False, "temperature": 0.7}, Sampling(temperature=0)),
    ],
)
def test_sampling_defaults(read, config, defaults):
    assert read({"generation_config.json": config}).defaults.sampling == defaults


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "\ufeff" + RIGHT, "tokenizer_config.json": {"chat_template": "wrong"}},
        {
            "tokenizer_config.json": {"chat_template": RIGHT},
            "chat_template.json": {"chat_template": "wrong"},
        },
        {"tokenizer_config.json": {"chat_template": None}, "chat_template.json": {"chat_template": RIGHT}},
        {"additional_chat_templates/rag.jinja": "wrong", "tokenizer_config.json": {"chat_template": RIGHT}},
        {"chat_template.jinja": "", "tokenizer_config.json": {"chat_template": RIGHT}},
        {"tokenizer_config.json": {"chat_template": " \n"}, "chat_template.json": {"chat_template": RIGHT}},
        {"special_tokens_map.json": {"bos_token": "right"}, "chat_template.jinja": "{{ bos_token }}" + SHOW},
        {
            "tokenizer_config.json": {
                "chat_template": [
                    {"name": "rag", "template": "wrong"},
                    {"name": "default", "template": RIGHT},
                ]
            }
        },
    ],
)
def test_the_template_is_found(read, files):
    assert read(files).template.render([], {}, True) == "right"


@pytest.mark.parametrize("in_files", [False, True])
def test_a_second_template_serves_conversations_with_tools(read, in_files):
    named = [
        {"name": "default", "template": "plain" + SHOW},
        {"name": "tool_use", "template": "tools" + SHOW},
    ]
    files = {
        "chat_template.jinja": "plain" + SHOW,
        "additional_chat_templates/tool_use.jinja": "tools" + SHOW,
    }
    template = read(files if in_files else {"tokenizer_config.json": {"chat_template": named}}).template
    assert [template.render([], {"tools": tools}, True) for tools in (None, [{}])] == ["plain", "tools"]


@pytest.mark.parametrize("entry", [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"forced_bos_token_id": 0}])
def test_a_generation_entry_that_cannot_be_honoured_is_refused_until_it_is_removed(read, entry):
    [name], files = (
        entry,
        {"generation_config.json": entry | {"top_k": 5, "do_sample": True, "typical_p": 1.0}},
    )
    with pytest.raises(CandelabraError, match=f"sets `{name}`.* --override-generation-config"):
        read(files)
    assert read(files, generation_config={name: None}).defaults.sampling == Sampling(top_k=5)


def test_an_old_checkpoint_has_its_generation_entries_in_the_config(read):
    defaults = read(
        {"config.json": CONFIG | {"top_p": 0.5, "do_sample": True, "suppress_tokens": [2]}}
    ).defaults
    assert (defaults.sampling, defaults.bad_words) == (Sampling(top_p=0.5), ((2,),))


def test_settings_override_the_files(read):
    files = {"generation_config.json": {"do_sample": False, "top_k": 20}, "chat_template.jinja": SHOW}
    overrides = {"temperature": 0.5, "max_new_tokens": 7}
    checkpoint = read(files, generation_config=overrides, chat_template=RIGHT, tool_format="granite")
    assert (checkpoint.defaults.sampling, checkpoint.defaults.cap) == (Sampling(temperature=0.5, top_k=20), 7)
    assert checkpoint.template.render([], {}, True) == "right"
    assert checkpoint.reply_format.calls.openers[0] == "<|tool_call|>"
    for bad in {"top_p": 2}, {"num_beams": 4}, {"eos_token_id": None}:
        with pytest.raises(CandelabraError, match=f"--override-generation-config.*{next(iter(bad))}"):
            read({}, generation_config=bad)
    with pytest.raises(CandelabraError, match="--chat-template is empty"):
        read(files, chat_template="\n")


@pytest.mark.parametrize("files", [{}, {"chat_template.jinja": "\n"}])
def test_a_model_without_a_template_takes_only_raw_prompts(read, files):
    prompter = PromptBuilder(read(files), CAPACITY)
    assert prompter.raw("a", True).tokens == [0]
    with pytest.raises(RequestError, match="no chat template"):
        prompter.chat(Conversation(messages=[{"role": "user", "content": "a"}]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", None),
        ("tokenizer.json", '{"model": '),
        ("config.json", None),
        ("config.json", CONFIG | {"eos_token_id": "two"}),
        ("generation_config.json", {"temperature": -1}),
        ("tokenizer_config.json", "[]"),
        ("tokenizer_config.json", {"chat_template": 3}),
        ("chat_template.jinja", "{% for x in %}"),
    ],
)
def test_a_missing_or_broken_file_is_named_in_one_line(read, name, content):
    with pytest.raises(CandelabraError, match=name) as caught:
        read({name: content})
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_link_that_leads_nowhere_is_no_absent_file(read, tmp_path, name):
    (tmp_path / name).symlink_to("gone")
    with pytest.raises(CandelabraError, match=f"cannot read .*{name}"):
        read({})
