"""Whatever is wrong at the start, the command ends with one line that names it."""

import json
import shutil
import socket
import subprocess
import sys

import pytest
import torch

from testkit.server.process import ranks_flag
from testkit.small_models import small


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return small.plain(tmp_path_factory.mktemp("llama"), "llama").folder


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "model")


def failure(folder, *flags):
    command = [sys.executable, "-m", "candelabra", "--w", folder, "--p", 0, *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert done.returncode > 0
    assert "Traceback" not in done.stderr
    *_, last = lines = done.stderr.splitlines()
    assert [line for line in lines if line.startswith("error: ")] == [last]
    return last


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1000])


def lose_a_shard(folder):
    shards = {"a": "model.safetensors", "b": "model-2.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def configured(**changes):
    return lambda folder: small.edit_config(folder, lambda config: config.update(changes))


def with_tensors(change):
    return lambda folder: small.edit_tensors(folder, change)


DAMAGE = {
    "does not exist": shutil.rmtree,
    "model-2.safetensors is missing": lose_a_shard,
    "truncated": truncate,
    "architecture `mamba`": configured(model_type="mamba"),
    "`bitsandbytes`": configured(quantization_config={"quant_method": "bitsandbytes"}),
    "lacks the tensor model.norm.weight": with_tensors(lambda tensors: tensors.pop("model.norm.weight")),
    "holds the tensor model.extra": with_tensors(
        lambda tensors: tensors.update({"model.extra": torch.ones(1)})
    ),
    "`data_type` is 'mx_int'": configured(
        quantization_config={"quant_method": "auto-round", "data_type": "mx_int"}
    ),
    "holds an adapter": lambda folder: (folder / "adapter_config.json").write_text("{}"),
    "may be two different models": lambda folder: (folder / "model-00001-of-00002.safetensors").touch(),
    "does not show the user's message": lambda folder: (folder / "chat_template.jinja").write_text(
        "Not found"
    ),
    "tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
}


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.slow
def test_a_damaged_checkpoint(folder, cause):
    DAMAGE[cause](folder)
    assert cause in failure(folder, "--cpu")


@pytest.mark.slow
def test_a_rank_count_that_cannot_divide_the_model(folder):
    small.plain(folder, "llama", num_attention_heads=2)
    assert "3 ranks cannot share the model's 2 attention heads" in failure(folder, "--cpu", *ranks_flag(3))


def test_a_gpu_that_is_not_there(pristine):
    assert "GPU" in failure(pristine, "--d", 99)


def test_a_taken_port(pristine):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: address already in use" in failure(pristine, "--cpu", "--p", port)


def test_an_unknown_flag(pristine):
    assert "--fast" in failure(pristine, "--fast")
