"""Mistakes that other loaders have made with real checkpoints."""

import pytest
import torch

from candelabra.models.layers.mlp import load_mlp
from candelabra.models.specs.layer import MlpSpec
from testkit.small_models import gptq_writer
from testkit.small_models.reading import (
    HIDDEN,
    assert_equal,
    dense,
    llama_tensors,
    load_model,
    loader,
    random_matrix,
    write_checkpoint,
)
from testkit.small_models.writers import FORMATS

WIDTH = 320

QWEN = {"model_type": "qwen3_5_text", "num_key_value_heads": 3, "head_dim": 64}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain(name, weight):
    return {f"{name}.weight": weight.bfloat16()}, weight.bfloat16().float()


def check_matrices(folder, writes, config, **changes):
    """Write a matrix for each name in `writes`, and see that each is read back, with nothing left over."""
    written = {name: write(name, random_matrix(WIDTH, HIDDEN)) for name, write in writes.items()}
    tensors = {name: tensor for stored, _ in written.values() for name, tensor in stored.items()}
    source = loader(write_checkpoint(folder, tensors, config, **changes)).source
    weights = {name: source.matrix(name, WIDTH, HIDDEN).columns() for name in writes}
    source.finish()
    for name, (_, meant) in written.items():
        assert_equal(dense(weights[name], HIDDEN), meant)
    return weights


@pytest.mark.parametrize("declared", [{}, {"checkpoint_format": "gptq"}, {"checkpoint_format": "gptq_v2"}])
@pytest.mark.parametrize("stored", ["gptq", "gptq v2"])
def test_a_symmetric_zero_is_the_middle_code_whatever_is_declared(tmp_path, stored, declared):
    weights = check_matrices(tmp_path, {"m": FORMATS[stored].write}, FORMATS["gptq"].config | declared)
    assert weights["m"].zeros is None


def test_an_excluded_router_does_not_exclude_gate_proj(tmp_path):
    config, write = FORMATS["block fp8"]
    config = config | {"modules_to_not_convert": ["model.layers.0.mlp.gate"]}
    writes = {"model.layers.0.mlp.gate": plain, "model.layers.0.mlp.gate_proj": write}
    assert [weight.kind for weight in check_matrices(tmp_path, writes, config).values()] == ["plain", "fp8"]


def test_the_nvfp4_global_scale_multiplies_or_divides_by_its_name(tmp_path):
    writes = {name: FORMATS[f"{name} nvfp4"].write for name in ("modelopt", "compressed")}
    for config in FORMATS["modelopt nvfp4"].config, FORMATS["compressed nvfp4"].config:
        check_matrices(tmp_path, writes, config)


@pytest.mark.parametrize("name", ["modelopt nvfp4", "compressed nvfp4", "modelopt fp8"])
def test_gate_and_up_keep_their_own_global_scales(tmp_path, name):
    config, write = FORMATS[name]
    gate, gate_meant = write("l.mlp.gate_proj", random_matrix(WIDTH, HIDDEN) * 2.14)
    up, up_meant = write("l.mlp.up_proj", random_matrix(WIDTH, HIDDEN))
    down, _ = write("l.mlp.down_proj", random_matrix(HIDDEN, WIDTH))
    mlp = load_mlp(loader(write_checkpoint(tmp_path, gate | up | down, config)), "l", MlpSpec(WIDTH))
    assert_equal(torch.cat([part.dequantize() for part in mlp.gate_up]), torch.cat([gate_meant, up_meant]))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", ["modelopt mixed", "modelopt fp8", "block fp8", "gptq"])
def test_a_quantized_head_is_read_as_such(tmp_path, name, tied):
    config, write = FORMATS[name]
    tensors, meant = write("lm_head", random_matrix(64, HIDDEN))
    write_checkpoint(tmp_path, llama_tensors() | tensors, config, tie_word_embeddings=tied)
    [head] = load_model(loader(tmp_path)).head
    assert_equal(head.dequantize(), meant)


def test_negative_scales_keep_their_sign(tmp_path):
    config, write = FORMATS["auto_round:auto_gptq"]
    assert 0.3 < (check_matrices(tmp_path, {"m": write}, config)["m"].scales < 0).float().mean() < 0.7


def test_each_part_of_a_fused_matrix_has_its_own_settings(tmp_path):
    config, write = FORMATS["auto_round:auto_gptq"]
    finer = {"bits": 8, "group_size": 32, "sym": False}
    extra = {"attn.in_proj_a": {"bits": 16}, ".*in_proj_[bz]": finer, "attn.in_proj_b": {"group_size": 128}}
    writes = {"attn.in_proj_qkv": write, "attn.in_proj_a": plain, "attn.in_proj_b": write}
    writes["attn.in_proj_z"] = lambda name, weight: gptq_writer.write(name, weight, finer)
    weights = check_matrices(tmp_path, writes, config | {"extra_config": extra})
    assert [weight.kind for weight in weights.values()] == ["int4", "plain", "int4", "int8"]


@pytest.mark.parametrize("packed", [False, True])
def test_the_draft_head_is_read_as_it_is_stored(tmp_path, packed):
    """The config says the opposite of the truth."""
    config, write = FORMATS["gptq"]
    config = config | {"dynamic": {"-:.*mtp.*": {}} if packed else {}}
    writes = dict.fromkeys(["mtp.fc", "mtp.layers.0.mlp.up_proj"], write if packed else plain)
    hybrid = QWEN | {"layer_types": ["full_attention"]}
    weights = check_matrices(tmp_path, writes, config, **hybrid)
    assert {weight.kind for weight in weights.values()} == {"int4" if packed else "plain"}


def test_act_order_shards_get_their_fp16_scales_in_a_bf16_model(tmp_path):
    config, write = FORMATS["gptq act-order"]
    tensors, meant = write("m", random_matrix(HIDDEN, WIDTH))
    assert not torch.equal(tensors["m.scales"], tensors["m.scales"].bfloat16().half())
    stored = loader(write_checkpoint(tmp_path, tensors, config, dtype="bfloat16")).source.matrix(
        "m", HIDDEN, WIDTH
    )
    assert_equal(dense(stored.columns(slice(192, WIDTH)), 128), meant[:, 192:])


def test_every_zero_centred_norm_gets_its_one_in_fp32(tmp_path):
    names = ["model.norm", "mtp.norm", "mtp.pre_fc_norm_hidden", "mtp.layers.0.self_attn.q_norm"]
    tensors = {f"{name}.weight": torch.full([HIDDEN], 2.0**-10).bfloat16() for name in names}
    load = loader(write_checkpoint(tmp_path, tensors, **QWEN, layer_types=["full_attention"]))
    for name in names * 2:
        assert_equal(load.norm(name, HIDDEN), torch.full([HIDDEN], 1 + 2.0**-10))
