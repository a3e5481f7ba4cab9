import json

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from candelabra.errors import CandelabraError
from candelabra.models.config import read_config
from candelabra.models.rope import make_rope
from candelabra.models.source import check_format
from tests.models.reading import CONFIG, write_config

CONTEXT = 4096
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def assert_rope_is(rope, scaling):
    parameters = {"rope_theta": 5e5} | scaling
    theirs = LlamaRotaryEmbedding(
        LlamaConfig(**CONFIG | {"max_position_embeddings": CONTEXT}, rope_parameters=parameters)
    )
    torch.testing.assert_close(rope.frequencies, theirs.inv_freq, rtol=1e-5, atol=0)
    assert rope.magnitude == pytest.approx(theirs.attention_scaling)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.0},
        LLAMA3,
        YARN,
        YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False},
        YARN | {"attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        {"rope_type": "yarn", "factor": 2.0},
    ],
    ids=str,
)
def test_rope_is_that_of_transformers_in_old_and_new_spellings(tmp_path, scaling):
    older = {"type" if name == "rope_type" else name: value for name, value in scaling.items()}
    for spelling in (
        {"rope_parameters": {"rope_theta": 5e5} | scaling},
        {"rope_theta": 5e5, "rope_scaling": older},
    ):
        write_config(tmp_path, max_position_embeddings=CONTEXT, **spelling)
        assert_rope_is(make_rope(read_config(tmp_path)), scaling)


@pytest.mark.parametrize(("scaling", "trained"), [({}, CONTEXT), (YARN | {"attention_factor": 1.5}, 1024)])
def test_the_yarn_factor_stretches_the_trained_context(tmp_path, scaling, trained):
    write_config(tmp_path, max_position_embeddings=CONTEXT, rope_theta=5e5, rope_scaling=scaling)
    rope = make_rope(read_config(tmp_path, 8.0))
    assert rope.context == 8 * trained
    assert_rope_is(rope, {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": trained})


def test_a_smaller_yarn_factor_shortens_a_stretched_context(tmp_path):
    write_config(tmp_path, max_position_embeddings=CONTEXT, rope_scaling=YARN)
    assert make_rope(read_config(tmp_path, 2.0)).context == 2048


def test_the_yarn_factor_does_not_replace_another_scaling(tmp_path):
    with pytest.raises(CandelabraError, match="`llama3` rope scaling"):
        read_config(write_config(tmp_path, rope_scaling=LLAMA3), 2.0)


def test_yarn_stretches_the_real_qwen(real_configs):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    folder = real_configs / "Qwen3.6-27B-FP8"
    theirs = AutoConfig.from_pretrained(folder).text_config
    theirs.rope_parameters |= YARN | {"original_max_position_embeddings": 262144}
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](theirs, "cpu")
    rope = make_rope(read_config(folder, 4.0))
    torch.testing.assert_close(rope.frequencies, frequencies, rtol=1e-5, atol=0)
    assert (rope.magnitude, rope.context) == (pytest.approx(magnitude), 1048576)


@pytest.mark.parametrize(
    ("file", "content", "method"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, "modelopt"),
        ("quantize_config.json", {"bits": 4, "group_size": 16}, "gptq"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 16, "group_size": 16, "version": "GEMM"}, "awq"),
        ("quantization_config.json", {"quant_method": "intel/auto-round", "group_size": 16}, "auto-round"),
    ],
)
def test_a_separate_quantization_file_counts_only_where_the_config_is_silent(tmp_path, file, content, method):
    (tmp_path / file).write_text(json.dumps(content))
    config = read_config(write_config(tmp_path))
    check_format(config)
    assert (config.quantization["quant_method"], config.quantization["group_size"]) == (method, 16)
    inside = {"quant_method": "fp8"}
    assert read_config(write_config(tmp_path, quantization_config=inside)).quantization == inside


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "architecture `gpt2` is not one of .*llama"),
        ({"hidden_size": None}, "lacks `hidden_size`"),
        ({"hidden_size": "big"}, "`hidden_size` is 'big'"),
        ({"num_hidden_layers": 0}, "must be positive"),
        ({"num_key_value_heads": 2}, "3 attention heads cannot share 2 KV heads"),
        ({"hidden_act": "gelu"}, "activation `gelu`"),
        ({"layer_types": ["mamba"]}, "layers of type mamba"),
        ({"logits_scaling": 0}, "`logits_scaling` is 0"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope scaling `longrope`"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": "4"}}, "`factor` is '4'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "format `bitsandbytes` is not one of"),
        ({"quantization_config": {"group_size": 64, "bits": 4}}, "names no `quant_method`"),
        ({"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}, "layout `marlin`"),
        (
            {"quantization_config": {"quant_method": "gptq", "dynamic": {"-:(": {}}}},
            "not a regular expression",
        ),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "layout `gemv`"),
    ],
)
def test_a_config_that_cannot_be_served_says_why(tmp_path, changes, cause):
    with pytest.raises(CandelabraError, match=cause):
        config = read_config(write_config(tmp_path, **changes))
        make_rope(config)
        check_format(config)
