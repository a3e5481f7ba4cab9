"""Checkpoints as people really have them: those that load alike, and those that must say what is wrong."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from candelabra.errors import CandelabraError
from candelabra.models.config import read_config
from candelabra.models.weights.tensors import mapped_tensor, read_ahead
from candelabra.ops.reference.backend import ReferenceOps
from candelabra.pretrained.sources import open_source
from candelabra.pretrained.sources.safetensors_file import SafetensorsFile
from candelabra.pretrained.sources.tensor_file import BLOCK
from testkit.small_models.reading import (
    HIDDEN,
    llama_tensors,
    load_model,
    loader,
    write_checkpoint,
    write_config,
)

INDEX, FIRST = "model.safetensors.index.json", "0.safetensors"
NORM, ATTENTION = "model.norm.weight", "model.layers.0.self_attn"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def tensors():
    return llama_tensors() | {"lm_head.weight": torch.randn(64, HIDDEN)}


@pytest.fixture
def sharded(tmp_path, tensors):
    homes = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({n: t for n, t in tensors.items() if homes[n] == file}, tmp_path / file, {"format": "pt"})
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": homes}, indent=1))
    return write_config(tmp_path)


def assert_holds(folder, tensors):
    load_model(loader(folder))
    source = open_source(folder)
    for name, tensor in tensors.items():
        assert torch.equal(mapped_tensor(source.file_of(name), name, tensor.shape), tensor)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_any_editor_may_save_the_config_and_the_index(sharded, tensors, encoding, newline):
    before = read_config(sharded)
    for path in sharded.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline=newline)
    assert read_config(sharded) == before
    assert_holds(sharded, tensors)


def test_files_may_be_links(sharded, tensors, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my models")
    for path in sharded.iterdir():
        (folder / path.name).symlink_to(path)
    assert_holds(folder, tensors)


def test_shards_need_no_index_and_macos_litter_is_ignored(sharded, tensors):
    (sharded / INDEX).unlink()
    (sharded / f"._{FIRST}").write_bytes(b"\0\5\26\7")
    assert_holds(sharded, tensors)


def test_an_index_left_over_beside_a_single_file_is_ignored(sharded, tensors):
    for path in sharded.glob("*.safetensors"):
        path.unlink()
    assert_holds(write_checkpoint(sharded, tensors), tensors)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("model.safetensors", f"both model.safetensors and shards such as {FIRST}"),
        ("model-00001-of-00009.safetensors", "shards that its index does not name"),
        ("adapter_config.json", "holds an adapter .* Merge it"),
        ("adapter_model.safetensors", "holds an adapter .* Merge it"),
    ],
)
def test_a_folder_that_can_mean_two_models_is_refused(sharded, tensors, file, cause):
    save_file(tensors, sharded / file)
    with pytest.raises(CandelabraError, match=cause):
        loader(sharded)


def test_shards_without_their_index_are_a_second_model_too(tmp_path, tensors):
    save_file(tensors, tmp_path / "model-00001-of-00001.safetensors")
    with pytest.raises(CandelabraError, match=r"both model\.safetensors and shards"):
        loader(write_checkpoint(tmp_path, tensors))


def test_two_shards_may_repeat_a_tensor_but_not_disagree(sharded, tensors):
    (sharded / INDEX).unlink()
    save_file({NORM: tensors[NORM]}, sharded / "same.safetensors")
    assert_holds(sharded, tensors)
    save_file({NORM: tensors[NORM] + 1}, sharded / "other.safetensors")
    with pytest.raises(CandelabraError, match=f"hold different values for {NORM}"):
        loader(sharded)


def test_a_file_that_is_written_to_during_the_load_is_named(sharded):
    weights = loader(sharded).source
    os.utime(sharded / FIRST, ns=(0, 0))
    with pytest.raises(CandelabraError, match=f"{FIRST} changed while it was being loaded"):
        weights.fingerprint()


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        (FIRST, None, f"shard .*{FIRST} is missing"),
        (FIRST, lambda data: data[:-1], f"{FIRST} is truncated.* of .* bytes"),
        (FIRST, lambda data: data[:100], f"{FIRST} is truncated"),
        (FIRST, lambda data: b"", f"{FIRST} is truncated"),
        (FIRST, lambda data: bytes(len(data)), f"{FIRST} is truncated or damaged"),
        (FIRST, lambda data: b"<html>Access denied</html>", f"{FIRST} is truncated or damaged"),
        (FIRST, lambda data: data.replace(b'"BF16"', b'"F32" '), "do not fit its shape"),
        (FIRST, lambda data: POINTER, f"{FIRST} is a Git LFS pointer"),
        (FIRST, lambda data: b"GGUF" + data, f"{FIRST} is a GGUF file"),
        (INDEX, lambda data: POINTER, f"{INDEX} is a Git LFS pointer"),
        (INDEX, lambda data: b"{}", "has no `weight_map`"),
        ("config.json", None, "cannot read .*config.json"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "should hold a JSON object"),
    ],
)
def test_a_damaged_file_is_named(sharded, file, change, cause):
    data = (sharded / file).read_bytes()
    (sharded / file).unlink()
    if change:
        (sharded / file).write_bytes(change(data))
    with pytest.raises(CandelabraError, match=cause):
        load_model(loader(sharded))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], r"holds no \.safetensors file$"),
        (["pytorch_model.bin"], "pytorch_model.bin is a pickle file"),
        (["model.safetensors.crdownload"], "download is unfinished"),
        ([FIRST, f"{FIRST}.aria2"], "still being downloaded"),
    ],
)
def test_a_folder_without_weights_says_what_it_holds(tmp_path, files, cause):
    for file in files:
        (tmp_path / file).touch()
    with pytest.raises(CandelabraError, match=cause):
        loader(write_config(tmp_path))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({NORM: None}, f"lacks the tensor {NORM}"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({NORM: torch.ones(7)}, rf"{NORM} has the shape \[7\]; config.json implies \[{HIDDEN}\]"),
        ({NORM: torch.ones(HIDDEN).int()}, "where floats belong"),
        ({"model.layers.1.input_layernorm.weight": torch.ones(HIDDEN)}, r"layers\.1\..* has no place for"),
        ({f"{ATTENTION}.o_proj.pre_quant_scale": torch.ones(HIDDEN)}, "pre_quant_scale, which"),
        ({f"{ATTENTION}.q_proj.bias": torch.ones(HIDDEN)}, "q_proj.bias, which"),
        ({"lm_head.weight": torch.ones(64, HIDDEN // 2).byte()}, "config.json has no `quantization_config`"),
        ({f"{ATTENTION}.o_proj.weight_scale": torch.ones(1)}, "weight_scale, which"),
        ({"lm_head.qweight": torch.ones(24, 64).int()}, "config.json has no `quantization_config`"),
    ],
)
def test_a_missing_wrong_or_spare_tensor_is_named(tmp_path, tensors, changes, cause):
    write_checkpoint(tmp_path, {name: t for name, t in (tensors | changes).items() if t is not None})
    with pytest.raises(CandelabraError, match=cause):
        load_model(loader(tmp_path))


def test_reading_ahead_takes_the_blocks_of_one_layer(tmp_path):
    spans = {
        "layers.1.a": (0, 8),
        "layers.10.a": (BLOCK, 2 * BLOCK),
        "layers.1.b": (3 * BLOCK, 4 * BLOCK),  # the header pushes its end into a fifth block
        "layers.2.damaged": (-(2**60), 8),
    }
    header = json.dumps({name: {"data_offsets": span} for name, span in spans.items()}).encode()
    (tmp_path / FIRST).write_bytes(len(header).to_bytes(8, "little") + header + bytes(4 * BLOCK))
    file = SafetensorsFile(tmp_path / FIRST)
    for layer, blocks in {"layers.1.": [0, 3, 4], "layers.2.": [0], "layers.3.": []}.items():
        assert file.blocks(layer) == blocks
        for rank in range(4):
            read_ahead(file, layer, rank, 4)


def test_a_tied_embedding_may_be_saved_twice(tmp_path, tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].float()
    model = load_model(loader(write_checkpoint(tmp_path, tensors, tie_word_embeddings=True)))
    assert model.head is model.embedding


@pytest.mark.parametrize(
    ("scales", "wanted"),
    [
        ({}, (1, 1)),
        ({"k_proj.k_scale": 0.25, "v_proj.v_scale": 3.0}, (0.25, 3)),
        ({"k_scale": [0.25], "v_scale": [3.0], "q_scale": [9.0]}, (0.25, 3)),
        ({"k_scale": [0.125, 0.25, 0.125], "v_scale": [0.0]}, (0.25, 1)),
        ({"kv_scale": 0.5}, (0.5, 0.5)),
    ],
)
def test_only_an_fp8_cache_takes_the_checkpoints_scales(tmp_path, tensors, scales, wanted):
    write_checkpoint(tmp_path, tensors | {f"{ATTENTION}.{n}": torch.tensor(s) for n, s in scales.items()})
    for dtype, expected in (torch.float16, (1, 1)), (torch.float8_e4m3fn, wanted):
        ops = ReferenceOps()
        ops.kv_dtype = dtype
        heads = load_model(loader(tmp_path, ops=ops)).layers[0].mixer.heads
        assert (heads.k_scale, heads.v_scale) == expected
