"""Rules for the entries of a quantization config. Each format lists its own, and any other is refused.

The tensors show a matrix's layout, but not all of its meaning: MXINT4 has the names and types of MXFP4, and
weights that expect rotated inputs look like any others. Read by their looks, both would give noise.
"""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from candelabra.errors import CandelabraError
from candelabra.pretrained.resolved import Json


@dataclass(frozen=True)
class Matching:
    """A value whose text, in lower case, fits this pattern."""

    pattern: str


@dataclass(frozen=True)
class Each:
    """A map from the names of modules or groups to entries of their own."""

    entries: "Rules"


ANY = Matching("(?s).*")
Rules = dict[str, "Matching | Each | Rules"]


def any_value(names: str) -> Rules:
    return dict.fromkeys(names.split(), ANY)


# Formats read these, or see the same in the tensors.
SIZES = any_value("bits w_bit group_size q_group_size sym zero_point desc_act weight_block_size scale_dtype")
# The tensors show which modules are quantized.
MODULES = any_value(
    "modules_to_not_convert modules_to_convert modules_in_block_to_quantize block_name_to_quantize lm_head "
    "to_quant_block_names quant_block_list supported_types ignored_layers ignore exclude_modules targets "
    "fp_layers inside_layer_modules module_name_preceding_first_block"
)
# We keep activations in more bits than a checkpoint asks for, and --kv-cache-dtype sets the cache's type.
ACTIVATIONS = any_value(
    "activation_scheme activation_scale_ub act_bits act_data_type act_dynamic act_group_size act_sym "
    "input_activations output_activations attention_input_activations static_attention_dtype "
    "static_attention_granularity static_kv_dtype static_kv_granularity kv_cache_scheme kv_cache_quant_algo "
    "activation kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported"
)
# How the weights were found, and by what.
HISTORY = any_value(
    "dataset tokenizer batch_size train_bs seqlen model_seqlen nsamples n_samples pad_token_id iters lr "
    "minmax_lr amp gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning use_quant_input "
    "enable_quanted_input low_gpu_mem_usage enable_full_range enable_alg_ext damp_percent static_groups "
    "damp_auto_increment true_sequential act_group_aware mse hessian fallback gptaq foem smooth meta "
    "cache_block_outputs model_name_or_path model_file_base_name producer provider autoround_version "
    "global_compression_ratio scheme"
)
# Which of another program's kernels to use.
KERNELS = any_value(
    "use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len "
    "modules_to_fuse dequantize run_compressed use_optimized_inference"
)
# Any format may hold these, with any value.
HARMLESS = SIZES | MODULES | ACTIVATIONS | HISTORY | KERNELS | {"quant_method": ANY}


def check_entries(value: Any, rule: Matching | Each | Rules, path: str = "") -> None:
    """`path` is where `value` lies in the config."""
    if isinstance(rule, Matching):
        if not re.fullmatch(rule.pattern, str(value).lower()):
            raise CandelabraError(f"the quantization config's `{path}` is {value!r}, which is not supported")
    elif isinstance(value, list):
        for item in value:
            check_entries(item, rule, path)
    elif not isinstance(value, dict):
        raise CandelabraError(f"the quantization config's `{path}` should be a JSON object, not {value!r}")
    else:
        for name, item in value.items():
            inner = rule.entries if isinstance(rule, Each) else rule.get(name)
            where = f"{path}.{name}" if path else name
            if item is None or item is False or item in ({}, []):  # an entry that is off has no effect
                continue
            if inner is None:
                raise CandelabraError(
                    f"the quantization config's entry `{where}` is not supported. It may change what the "
                    "weights mean, so they cannot be served without it"
                )
            check_entries(item, inner, where)


def require_type(config: Json, name: str, kind: object) -> None:
    """For an entry that a format looks into. It may also be null or absent."""
    try:
        if config.get(name) is not None:
            msgspec.convert(config[name], kind)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise CandelabraError(f"the quantization config holds a bad value in `{name}`: {error}") from None
