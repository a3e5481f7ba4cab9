"""What ranks load from a GGUF file, against what they load from its source.

These files come from testkit's writer. tests/e2e/test_gguf.py has those of llama.cpp's own tools.
"""

import itertools
import re
from dataclasses import replace
from functools import cache

import gguf
import numpy as np
import pytest
import torch

from candelabra.daemon.platforms.cpu import CpuPlatform
from candelabra.errors import CandelabraError
from candelabra.models.config import read_config
from candelabra.models.layers.mlp import StoredMlp, own_units
from candelabra.models.weights.formats.base import empty_weight
from candelabra.models.weights.generated import Generated
from candelabra.models.weights.gguf import encoded
from candelabra.models.weights.gguf.decoding import BLOCK_TYPES
from candelabra.models.weights.shapes import read_shapes
from candelabra.models.weights.stored import Stored
from candelabra.overrides import Overrides
from candelabra.pretrained.gguf.types import TYPES
from testkit.gguf_blocks import QUANTIZED, random_blocks
from testkit.small_models import reading, small
from testkit.small_models.gguf_oracle import assert_same_shards, dequantized_copy
from testkit.small_models.gguf_sources import source_model
from testkit.small_models.gguf_writer import as_bf16, model_contents, save, write_gguf, write_mmproj
from tests.daemon.test_planner import assert_predicted

HYBRID = "qwen3_5_moe"
WRITABLE = [name for name in QUANTIZED if name in gguf.GGMLQuantizationType.__members__]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Gives a family's folder."""
    return cache(lambda kind: source_model(tmp_path_factory.mktemp(kind), kind).folder)


def random_types(*names):
    """An `encode` that gives each matrix random blocks of the next of these types."""
    types, seeds = itertools.cycle(names), itertools.count()

    def encode(name, values):
        dtype = next(types)
        if values.shape[-1] % TYPES[dtype].block:
            return as_bf16(name, values)
        return gguf.GGMLQuantizationType[dtype], random_blocks(dtype, *values.shape, seed=next(seeds))

    return encode


def edited(folder, path, change, encode=as_bf16):
    keys, tensors = model_contents(folder)
    change(tensors)
    return save(path, keys, tensors, encode)


def fuse(tensors, fused, *parts):
    for name in list(tensors):
        if found := re.fullmatch(rf"(blk\.\d+)\.{parts[0]}\.(weight|bias)", name):
            pieces = [tensors.pop(f"{found[1]}.{part}.{found[2]}") for part in parts]
            tensors[f"{found[1]}.{fused}.{found[2]}"] = torch.cat(pieces, 0 if found[2] == "bias" else -2)


@pytest.mark.parametrize("kind", [kind for kind in small.CONFIGS if not kind.startswith("qwen3_5")])
def test_each_family_loads_as_its_source(source, tmp_path, kind):
    assert_same_shards(write_gguf(source(kind), tmp_path / "small.gguf"), source(kind), ranks=2)


@pytest.fixture(scope="module")
def mixed(source, tmp_path_factory):
    """A split file in which all types are mixed, and a folder of the same values."""
    root, folder = tmp_path_factory.mktemp("mixed"), source(HYBRID)
    path = write_gguf(folder, root / "small.gguf", encode=random_types(*WRITABLE), split=40)
    write_mmproj(folder, root / "mmproj.gguf")
    plain = write_gguf(folder, tmp_path_factory.mktemp("plain") / "small.gguf")
    return path, dequantized_copy(folder, root / "copy", (plain, path)).folder


def test_mixed_types_with_reordered_heads_a_tower_and_mtp(mixed):
    assert_same_shards(*mixed, ranks=2)


@pytest.mark.usefixtures("one_core")
def test_the_plan_is_what_mixed_types_take(mixed):
    assert_predicted(mixed[0], CpuPlatform, ranks=2, drafts=2)


def test_the_plan_has_the_very_forms_that_are_loaded(mixed):
    load = reading.loader(mixed[0])
    shapes = read_shapes(mixed[0], load.config)
    for layer in range(3):
        module, shape = f"model.layers.{layer}.linear_attn.out_proj", (256, 768)
        planned, real = (each.matrix(module, *shape).columns() for each in (shapes, load.source))
        assert [t.shape for t in planned.tensors().values()] == [t.shape for t in real.tensors().values()]


def test_random_weights_can_stand_in_for_mixed_types(mixed):
    """As they do in `candelabra check --run`."""
    load = reading.loader(mixed[0])
    generated = Generated(load.config, "cpu", saved=load.source)
    real, random = (reading.load_model(each) for each in (load, replace(load, source=generated)))
    for one, other in zip(real.layers, random.layers, strict=True):
        assert [part.kind for part in one.mixer.inputs] == [part.kind for part in other.mixer.inputs]
        assert all(part.dequantize().isfinite().all() for part in other.mixer.inputs)


def test_widened_types_are_announced_with_both_sizes(source, tmp_path):
    def notices(*types):
        path = write_gguf(source(HYBRID), tmp_path / f"{types[0]}.gguf", encode=random_types(*types))
        return reading.loader(path).source.notices()

    assert not notices("Q4_K", "IQ4_XS", "MXFP4")
    [notice] = notices("TQ2_0", "Q6_K")
    in_memory, on_disk = map(float, re.findall(r"([\d.]+) MiB", notice))
    assert "(TQ2_0)" in notice and in_memory / on_disk == pytest.approx(2, rel=0.2)


def test_a_rank_decodes_only_the_blocks_under_its_shard(source, tmp_path, monkeypatch):
    path = write_gguf(source(HYBRID), tmp_path / "small.gguf", encode=random_types("Q4_K"))
    asked, decode = [], encoded.decode
    monkeypatch.setattr(
        encoded, "decode", lambda *arguments: asked.append(arguments[2:]) or decode(*arguments)
    )
    output = reading.loader(path).source.matrix("model.layers.3.self_attn.o_proj", 256, 1024)
    output.rows(slice(10, 20)).rows(torch.tensor([3, 1])).columns(slice(384, 640))
    assert [[part.tolist() for part in call] for call in asked] == [[[13, 11], [1, 2]]]


@pytest.mark.parametrize("kind", ["llama", HYBRID])
def test_fused_tensors(source, tmp_path, kind):
    def fuse_all(tensors):
        fuse(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
        fuse(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        fuse(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
        fuse(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")

    if kind == HYBRID:
        write_mmproj(source(kind), tmp_path / "mmproj.gguf")
    assert_same_shards(edited(source(kind), tmp_path / "small.gguf", fuse_all), source(kind), ranks=1)


def test_the_oldest_qwen3_next_files_keep_the_fused_input(source, tmp_path):
    folder = source("qwen3_next")
    saved = reading.loader(folder).source

    def as_in_transformers(tensors):
        for layer in range(3):
            rows = sum(len(tensors.pop(f"blk.{layer}.attn_{part}.weight")) for part in ("qkv", "gate"))
            name = f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"
            tensors[f"blk.{layer}.ssm_in.weight"] = saved.tensor(name, rows, 256)

    assert_same_shards(edited(folder, tmp_path / "small.gguf", as_in_transformers), folder, ranks=1)


def test_mtp_may_be_absent_or_in_a_file_of_its_own(source, tmp_path):
    path = write_gguf(source("qwen3_next"), tmp_path / "small.gguf", mtp="none")
    assert not read_shapes(path, read_config(path)).has("mtp.fc")
    write_gguf(source("qwen3_next"), tmp_path / "mtp-small.gguf", mtp="only")
    assert_same_shards(path, source("qwen3_next"), ranks=1)


def test_isq_rounds_a_16_bit_file_as_it_does_the_source(source, tmp_path):
    assert_same_shards(write_gguf(source("llama"), tmp_path / "small.gguf"), source("llama"), 2, isq="int4")


def test_a_tower_that_the_config_switches_off_is_not_left_over(mixed):
    overrides = Overrides(config_entries={"language_model_only": True})
    config = read_config(mixed[0], None, overrides)
    assert config.vision is None
    assert not read_shapes(mixed[0], config, overrides).has("model.visual.merger.norm")


@pytest.mark.parametrize(("width", "shares"), [(768, [192] * 4), (4864, [1280, 1152, 1280, 1152])])
def test_blocks_are_cut_finer_where_halves_would_unbalance_the_ranks(mixed, width, shares):
    down = Stored(empty_weight(BLOCK_TYPES["Q4_K"].scheme, (16, width), torch.device("meta")), 256)
    load, mlp = reading.loader(mixed[0], ranks=4), StoredMlp(down, down, down)
    assert [own_units(replace(load, rank=rank), mlp)[0] for rank in range(4)] == shares


def test_a_decay_that_is_positive_is_refused(source, tmp_path):
    path = edited(source("qwen3_next"), tmp_path / "small.gguf", lambda t: t["blk.1.ssm_a"].neg_())
    with pytest.raises(CandelabraError, match=r"blk\.1\.ssm_a holds a decay"):
        reading.load_model(reading.loader(path))


def test_an_fp8_cache_takes_the_files_scales(source, tmp_path):
    scale = {"blk.1.attn_v.v_scale": torch.tensor([0.25])}
    load = reading.loader(edited(source("qwen3"), tmp_path / "small.gguf", lambda t: t.update(scale)))
    load.ops.kv_dtype = torch.float8_e4m3fn
    heads = reading.load_model(load).layers[1].mixer.heads
    assert (heads.k_scale, heads.v_scale) == (1, 0.25)


def test_a_tied_embedding_is_packed_once(source, tmp_path):
    path = write_gguf(source("granite"), tmp_path / "small.gguf", encode=random_types("Q5_1"))
    model = reading.load_model(reading.loader(path, isq="int8"))
    assert model.head is model.embedding and model.head[0].kind == "int5"


def test_a_saved_head_is_used_even_if_another_config_says_tied(source, tmp_path):
    load = reading.loader(write_gguf(source("mistral"), tmp_path / "small.gguf"))
    model = reading.load_model(replace(load, config=replace(load.config, tied=True)))
    assert not torch.equal(model.head[0].codes, model.embedding[0].codes)


@pytest.mark.parametrize("encode", [as_bf16, random_types("NVFP4"), random_types("IQ4_NL")])
def test_a_scale_tensor_multiplies_each_expert(source, tmp_path, encode):
    factors, module = torch.arange(1.0, 7), "model.layers.0.mlp.experts.*.up_proj"
    scales = {"blk.0.ffn_up_exps.scale": factors, "blk.0.ffn_up_exps.input_scale": factors}
    blocks = cache(lambda shape: encode("", np.ones(shape, np.float32)))

    def values(name, added):
        path = edited(
            source("qwen3_moe"), tmp_path / name, lambda t: t.update(added), lambda _, v: blocks(v.shape)
        )
        return (
            reading.loader(path).source.matrix(module, 6, 192, 192).rows(slice(16, 48)).columns().dequantize()
        )

    assert torch.equal(values("scaled.gguf", scales), values("bare.gguf", {}) * factors[:, None, None])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("blk.1.ffn_up.weight"), r"lacks the tensor blk\.1\.ffn_up\.weight"),
        (lambda t: t.update({"blk.0.attn_sinks.weight": torch.ones(6)}), r"blk\.0\.attn_sinks.* no place"),
        (lambda t: t.update({"blk.2.attn_norm.weight": torch.ones(192)}), r"blk\.2\.attn_norm.* no place"),
        (lambda t: t.update({"output_norm.scale": torch.ones(1)}), r"output_norm\.scale.* no place"),
        (lambda t: t.update({"blk.0.attn_k.weight": torch.ones(64, 192)}), r"\[64, 192\].* \[128, 192\]"),
        (lambda t: t.update({"blk.0.attn_k.scale": torch.ones(128)}), r"attn_k\.scale has the shape"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_before_any_is_read(source, tmp_path, change, message):
    path = edited(source("qwen3"), tmp_path / "small.gguf", change)
    with pytest.raises(CandelabraError, match=message):
        read_shapes(path, read_config(path))
