"""--hf-overrides, --hf-config-path and --tokenizer mean what they mean in vLLM."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

from candelabra.cli.model_source import locate
from candelabra.errors import CandelabraError
from candelabra.models.config import read_config
from candelabra.pretrained.config_entries import merge_entries
from candelabra.pretrained.sources import open_source
from testkit.server import accuracy
from testkit.server.process import HTTP, serve
from testkit.small_models import small
from testkit.small_models.reading import write_config
from tests.models.test_kept_models import settings_of

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
QWEN_ROPE = small.QWEN3_5["rope_parameters"]
QWEN_TEXT = {"num_hidden_layers": 4, "max_position_embeddings": 32, "rope_parameters": QWEN_ROPE}
CONFIGS = {
    "multimodal": {"model_type": "qwen3_5", "text_config": QWEN_TEXT},
    "text alone": {"model_type": "qwen3_5_text", **QWEN_TEXT},
    "transformers 4": {"model_type": "qwen3", "rope_theta": 1e7, "rope_scaling": None},
    "transformers 5": {"model_type": "qwen3", "rope_parameters": {"rope_type": "default", "rope_theta": 1e7}},
    "scaled": {"model_type": "qwen3", "rope_theta": 1e7, "rope_scaling": OLD_YARN | {"beta_fast": 8.0}},
}


def resolved(line):
    found = locate(settings_of(line), weights=False)
    return open_source(Path(found.model), found.overrides).resolve(found.digest)


def overridden(folder, config, entries):
    (folder / "config.json").write_text(json.dumps(CONFIGS[config]))
    return resolved(f"{folder} --hf-overrides {shlex.quote(json.dumps(entries))}")


@pytest.mark.parametrize(
    ("config", "entries", "rope"),
    [
        ("multimodal", {"text_config": {"rope_parameters": QWEN_ROPE | YARN}}, QWEN_ROPE | YARN),
        ("multimodal", {"text_config": {"rope_parameters": YARN}}, QWEN_ROPE | YARN),
        ("multimodal", {"text_config": {"rope_scaling": OLD_YARN}}, QWEN_ROPE | YARN),
        ("multimodal", {"text_config": {"rope_theta": 5.0}}, QWEN_ROPE | {"rope_theta": 5.0}),
        ("text alone", {"text_config": {"rope_parameters": YARN}}, QWEN_ROPE | YARN),
        ("transformers 4", {"rope_parameters": YARN}, YARN),
        ("transformers 4", {"rope_scaling": OLD_YARN}, YARN),
        ("transformers 5", {"rope_parameters": YARN}, YARN),
        ("transformers 5", {"rope_scaling": OLD_YARN, "rope_theta": 5.0}, YARN | {"rope_theta": 5.0}),
        ("scaled", {"rope_parameters": YARN | {"factor": 2.0}}, YARN | {"factor": 2.0}),
        ("scaled", {"rope_scaling": None}, {"rope_type": "default"}),
        ("scaled", {"rope_theta": 5.0}, YARN | {"beta_fast": 8.0, "rope_theta": 5.0}),
    ],
)
def test_every_recipe_for_the_rope_keeps_the_models_theta(tmp_path, caplog, config, entries, rope):
    assert overridden(tmp_path, config, entries).text_config["rope_parameters"] == {"rope_theta": 1e7} | rope
    assert "no effect" not in caplog.text


def test_objects_are_merged_only_within_a_sub_config():
    config = {"a": {"b": 1, "c": 1}, "vision_config": {"a": {"b": 1, "c": 1}, "d": [1]}}
    entries = {"a": {"b": 2}, "vision_config": {"a": {"b": 2}, "d": [2]}}
    assert merge_entries(config, entries) == {
        "a": {"b": 2},
        "vision_config": {"a": {"b": 2, "c": 1}, "d": [2]},
    }


def test_each_set_of_entries_has_its_own_result(tmp_path):
    sizes = [overridden(tmp_path, "scaled", {"head_dim": size}).text_config["head_dim"] for size in (16, 32)]
    assert sizes == [16, 32]
    assert resolved(tmp_path).text_config["head_dim"] == 128


def test_an_entry_without_effect_is_named(tmp_path, caplog):
    entries = {"architectures": ["X"], "head_dim": 8, "text_config": {"head_dim": 64, "head_dims": 8}}
    overridden(tmp_path, "multimodal", entries)
    assert "no effect on this model: architectures, head_dim, text_config.head_dims\n" in caplog.text


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (
            {"rope_parameters": YARN},
            "with --hf-overrides: `rope_parameters` has no effect outside `text_config`",
        ),
        ({"text_config": {"head_dim": "wide"}}, "with --hf-overrides: .*head_dim"),
        ({"text_config": {"rope_scaling": "yarn"}}, "`rope_scaling` should be a JSON object"),
        ({"text_config": 3}, "`text_config` should be a JSON object"),
    ],
)
def test_a_bad_entry_is_blamed_on_the_flag(tmp_path, entries, cause):
    with pytest.raises(CandelabraError, match=cause):
        overridden(tmp_path, "multimodal", entries)


@pytest.fixture
def folders(tmp_path):
    for name, kind in ("model", "llama"), ("other", "qwen2"):
        (tmp_path / name).mkdir()
        entries = {"model_type": kind, "num_key_value_heads": 1, "vocab_size": small.VOCAB}
        small.write_tokenizer(write_config(tmp_path / name, **entries))
        (tmp_path / name / "generation_config.json").write_text(json.dumps({"stop_strings": [name]}))
        (tmp_path / name / "chat_template.jinja").write_text(name)
    return tmp_path / "model", tmp_path / "other"


def test_the_configs_folder_has_the_generation_defaults_but_not_the_template(folders):
    model, other = folders
    (model / "config.json").unlink()
    found = resolved(f"{model} --hf-config-path {other}")
    assert (found.model_type, found.generation["stop_strings"]) == ("qwen2", ["other"])
    assert found.templates["default"].source == "model"
    (other / "generation_config.json").unlink()
    assert resolved(f"{model} --hf-config-path {other}").generation["stop_strings"] == ["model"]


def test_another_models_tokenizer_is_what_transformers_makes_of_its_folder(folders):
    """Qwen2's class composes accents, and Llama's does not."""
    model, other = folders
    text, found = "cafe\u0301", resolved(f"{model} --tokenizer {other}/tokenizer.json")
    wanted, own = (transformers.AutoTokenizer.from_pretrained(each).encode(text) for each in (other, model))
    assert tokenizers.Tokenizer.from_str(found.tokenizer).encode(text).ids == wanted != own
    assert (found.model_type, found.templates["default"].source) == ("llama", "other")


@pytest.mark.parametrize(
    ("flag", "file"), [("--tokenizer", "tokenizer.json"), ("--hf-config-path", "config.json")]
)
def test_an_error_names_the_folder_that_is_at_fault(folders, flag, file):
    model, other = folders
    for content in "{", "{}":
        (other / file).write_text(content)
        with pytest.raises(CandelabraError, match=str(other)) as error:
            resolved(f"{model} {flag} {other}")
        assert str(model) not in str(error.value)
    (other / file).unlink()
    with pytest.raises(CandelabraError, match=f"{other} holds no {file}"):
        resolved(f"{model} {flag} {other}")


def test_another_tokenizer_must_fit_the_models_vocabulary(folders, caplog):
    model, other = folders
    tokenizer = transformers.AutoTokenizer.from_pretrained(other)

    def log_with(vocab):
        caplog.clear()
        resolved(f"{model} --tokenizer {other} --hf-overrides '{json.dumps({'vocab_size': vocab})}'")
        return caplog.text

    size = len(tokenizer)
    assert log_with(size) == log_with(size + 8) == ""
    assert f"has {size} tokens and the model {2 * size}, so it may be another model's" in log_with(2 * size)
    assert "a prompt that holds one of the last 1 gets a 400" in log_with(size - 1)
    with pytest.raises(CandelabraError, match=f"{other} has {size} tokens and the model 200: "):
        log_with(200)


def test_a_config_that_cannot_be_served_is_named_where_it_lies(folders):
    model, other = folders
    write_config(other, hidden_act="gelu")
    with pytest.raises(CandelabraError, match=f"{other}/config.json"):
        read_config(model, overrides=settings_of(f"{model} --hf-config-path {other}").overrides)


@pytest.mark.slow
def test_qwens_yarn_recipe_reaches_the_ranks_and_outlasts_a_restart(tmp_path):
    text = small.CONFIGS["qwen3_5"]["text_config"] | {"max_position_embeddings": 32}
    whole, weights = small.plain(tmp_path / "whole", "qwen3_5", text_config=text).folder, tmp_path / "weights"
    stretched = shutil.copytree(whole, tmp_path / "stretched")
    small.edit_config(stretched, lambda config: config["text_config"]["rope_parameters"].update(YARN))
    oracle, unstretched = small.load_oracle(stretched), small.load_oracle(whole)
    weights.mkdir()
    (whole / "model.safetensors").rename(weights / "model.safetensors")

    recipe = json.dumps({"text_config": {"rope_parameters": QWEN_ROPE | YARN}})
    flags = ["--hf-overrides", recipe, "--hf-config-path", whole, "--tokenizer", whole, "--cpu"]
    checked = subprocess.run(
        [sys.executable, "-m", "candelabra", "check", weights, *flags], capture_output=True
    )
    assert b"context 128 tokens" in checked.stdout, checked.stderr

    prompt = accuracy.random_prompt(90)
    with serve(weights, *flags, "--d", "0,1", "--cache-memory", "64MiB") as server:
        result = accuracy.run(server, prompt)
        accuracy.check(result, oracle, "YaRN", 0.01)
        assert min(result.errors(unstretched)) > 0.05
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        assert HTTP.post(f"{server.url}/v1/chat/completions", json=chat).status_code == 200

        small.edit_config(whole, lambda config: config["text_config"].update(rms_norm_eps=1.0))
        server.ranks()[0].kill()
        server.wait_for_log("Restarting the ranks")
        accuracy.check(accuracy.run(server, prompt), oracle, "after a restart", 0.01)
