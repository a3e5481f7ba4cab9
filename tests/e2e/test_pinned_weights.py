"""Whatever happens to its folder, a running server answers from the weights that it started with, or ends."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save

from testkit.server.process import serve
from testkit.small_models import small

OPTIONS = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture
def folder(tmp_path):
    return small.plain(tmp_path / "model", "llama").folder


def logprobs(server):
    return server.complete([1, 2, 3], **OPTIONS)["choices"][0]["logprobs"]["token_logprobs"]


def changed(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    data = save(tensors, {"format": "pt"})
    assert len(data) == path.stat().st_size
    return data


def overwrite_and_hide_it(path):
    def retrain(tensors):
        tensors.update({name: torch.randn_like(tensor) for name, tensor in tensors.items()})

    before, data = path.stat(), changed(path, retrain)
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_with_one_other_value(path):
    path.with_name("new").write_bytes(changed(path, lambda tensors: tensors["model.norm.weight"][7].add_(1)))
    path.with_name("new").replace(path)


@pytest.mark.parametrize(
    "change", [overwrite_and_hide_it, pytest.param(replace_with_one_other_value, marks=pytest.mark.slow)]
)
def test_no_reply_goes_on_from_other_weights(folder, change):
    with serve(folder, "--no-enable-prefix-caching") as server:
        before = logprobs(server)
        change(folder / "model.safetensors")
        assert logprobs(server) == before

        events = server.stream([1, 2, 3], **OPTIONS | {"max_tokens": 1000})
        next(events)
        server.ranks()[0].kill()
        *_, last = events
        assert "weight files" in last["error"]["message"]
        assert server.process.wait(60) == 1
        assert "have changed since the server started" in server.log().splitlines()[-1]


@pytest.mark.slow
def test_edits_to_the_small_files_wait_for_the_next_start(folder):
    with serve(folder) as server:
        before = logprobs(server)
        small.edit_config(folder, lambda config: config.update(rms_norm_eps=0.5))
        shutil.move(folder / "tokenizer.json", folder / "tokenizer.old")
        server.ranks()[0].kill()
        server.wait_for_log("the ranks are back")
        assert logprobs(server) == before
