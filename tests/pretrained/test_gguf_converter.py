"""llama.cpp's own converter: its files give the source's config, and testkit's writer writes the same."""

import gguf
import numpy as np
import pytest

from candelabra.models.config import read_config
from candelabra.pretrained.sources import open_source
from candelabra.pretrained.sources.gguf_file import GgufFile
from testkit.small_models import llama_cpp, small
from testkit.small_models.gguf_sources import source_model
from testkit.small_models.gguf_writer import write_gguf, write_mmproj

pytestmark = [llama_cpp.needs_llama_cpp, pytest.mark.slow]
SEEING = "qwen3_5", "qwen3_5_moe"
# What our writer leaves out has no bearing on the model.
LEFT_OUT = {
    f"general.{key}" for key in ("size_label", "file_type", "quantization_version", "basename", "finetune")
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """For each family a folder, with the source in `small`."""
    root, jobs = tmp_path_factory.mktemp("converted"), []
    for kind in small.CONFIGS:
        folder = source_model(root / kind / "small", kind).folder
        jobs.append((folder, root / kind / "small.gguf", "--outtype", "bf16"))
        if kind in SEEING:
            jobs.append((folder, root / kind / "mmproj-BF16.gguf", "--outtype", "bf16", "--mmproj"))
    llama_cpp.convert_all(
        [*jobs, (root / "qwen3_5_moe/small", root / "mtp.gguf", "--outtype", "bf16", "--mtp")]
    )
    return root


def values_of(file, name):
    info = file.tensors[name]
    blocks = np.frombuffer(file.bytes_of(name), np.uint8).reshape(*info.shape[:-1], -1)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[info.dtype])


def assert_same_contents(ours, theirs):
    ours, theirs = GgufFile(ours), GgufFile(theirs)
    keys = [
        {key: file.header.values[key] for key in file.header.values.keys() - LEFT_OUT}
        for file in (ours, theirs)
    ]
    assert keys[0] == keys[1]
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name in theirs.tensors:
        np.testing.assert_allclose(values_of(ours, name), values_of(theirs, name), rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("kind", small.CONFIGS)
def test_the_config_is_that_of_the_source(root, kind, caplog):
    assert read_config(root / kind / "small.gguf") == read_config(root / kind / "small")
    assert not [record for record in caplog.records if record.name == "candelabra"]


@pytest.mark.parametrize("kind", [kind for kind in small.CONFIGS if kind != "qwen3_5"])  # it is written fused
def test_our_writer_writes_the_same_model(root, kind, tmp_path):
    assert_same_contents(write_gguf(root / kind / "small", tmp_path / "a.gguf"), root / kind / "small.gguf")


def test_our_writer_writes_the_same_mmproj_and_mtp_file(root, tmp_path):
    folder = root / "qwen3_5_moe/small"
    assert_same_contents(write_mmproj(folder, tmp_path / "a.gguf"), folder.with_name("mmproj-BF16.gguf"))
    assert_same_contents(write_gguf(folder, tmp_path / "b.gguf", mtp="only"), root / "mtp.gguf")


def test_quantized_splits_are_found_from_any_of_them(root, tmp_path):
    whole = llama_cpp.quantize(root / "qwen3/small.gguf", tmp_path / "whole.gguf", "Q4_K_M")
    splits = llama_cpp.split(whole, tmp_path / "split", 10)
    assert len(splits) == 3
    assert open_source(splits[1]).tensors.keys() == open_source(whole).tensors.keys()
    assert read_config(splits[1]) == read_config(root / "qwen3/small")
