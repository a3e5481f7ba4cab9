"""Every entry that a quantization config may hold. Any other is refused by name.

The tensors show a matrix's layout, but not all of its meaning: MXINT4 has the names and types of MXFP4, and
weights that expect rotated inputs look like any others. Read by their looks, both would give noise.
"""

import re
from dataclasses import dataclass
from typing import Any

from candelabra.errors import CandelabraError


@dataclass(frozen=True)
class Matching:
    """A value whose text, in lower case, fits this pattern."""

    pattern: str


@dataclass(frozen=True)
class Each:
    """A map from the names of modules or groups to entries of their own."""

    entries: "Table"


ANY = Matching("(?s).*")
Table = dict[str, "Matching | Each | Table"]


def any_value(names: str) -> Table:
    return dict.fromkeys(names.split(), ANY)


# The readers use these, or see the same in the tensors.
SIZES = any_value("bits w_bit group_size q_group_size sym zero_point desc_act weight_block_size scale_dtype")
# The tensors show which modules are quantized.
MODULES = any_value(
    "modules_to_not_convert modules_to_convert modules_in_block_to_quantize block_name_to_quantize lm_head "
    "to_quant_block_names quant_block_list supported_types ignored_layers ignore exclude_modules targets "
    "fp_layers inside_layer_modules module_name_preceding_first_block"
)
# Activations keep more bits than a checkpoint asks for, and the cache's type is a flag.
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
HARMLESS = SIZES | MODULES | ACTIVATIONS | HISTORY | KERNELS | {"quant_method": ANY}

# GPTQ's and AWQ's readers check `format`, `checkpoint_format`, `version` and `is_marlin_format`.
INTEGER_MODULE = HARMLESS | any_value("format checkpoint_format") | {"data_type": Matching("int|fp|float")}
INTEGERS = INTEGER_MODULE | {
    **any_value("version is_marlin_format"),
    "method": Matching("gptq|awq"),
    "data_type": Matching("int"),
    "pack_dtype": Matching("int32"),
    "backend": Matching("(?!llm-awq).*"),  # that one packs in another order
    "dynamic": Each(INTEGER_MODULE),
    "extra_config": Each(INTEGER_MODULE),
    "regex_config": Each(INTEGER_MODULE),
}
PACKINGS = Matching(
    r"auto|(auto_round:)?(auto_round|(auto_)?gptq(model)?|(auto_)?awq|llm_compressor|fp8(_static)?|exllamav2|"
    r"triton(v2)?|[mn][xv]_?fp\d?)(:(exllamav2|tritonv2|marlin|gemm))?"
)
AUTO_ROUND_MODULE = HARMLESS | {
    "data_type": Matching(r"int|b?fp?(8|16)?|float(16)?|mx_?fp[48]?(_rceil)?|nv_?fp4?")
}
AUTO_ROUND: Table = AUTO_ROUND_MODULE | {
    "packing_format": PACKINGS,
    "backend": PACKINGS,
    "fmt": Matching("e4m3"),
    "extra_config": Each(AUTO_ROUND_MODULE),
    "regex_config": Each(AUTO_ROUND_MODULE),
}
COMPRESSED_FORMATS = Matching(
    "dense|mixed-precision|(int|float|naive|pack|nvfp4-pack|mxfp4-pack|mxfp8)-quantized"
)
COMPRESSED_GROUP: Table = HARMLESS | {
    "format": COMPRESSED_FORMATS,
    "weights": {
        **any_value("num_bits symmetric group_size block_structure actorder dynamic scale_dtype zp_dtype"),
        **any_value("observer observer_kwargs"),
        "type": Matching("int|float"),
        "strategy": Matching("tensor|channel|group|tensor_group|block"),
    },
}
FP8: Table = {
    **AUTO_ROUND,  # it writes this format too, with its own entries
    "method": Matching("fp8"),
    "format": Matching("float8_e4m3fn"),
    "checkpoint_format": Matching("fp8|float8_e4m3fn"),
    "scale_fmt": Matching("float|ue8m0"),
    "expert_dtype": Matching("fp8"),
    "config_groups": Each(COMPRESSED_GROUP),
    **any_value("weight_per_tensor act_per_tensor"),
}
COMPRESSED: Table = HARMLESS | {
    "version": ANY,
    "format": COMPRESSED_FORMATS,
    "quantization_status": Matching("compressed|frozen|decompressed"),
    "config_groups": Each(COMPRESSED_GROUP),
    # Zeros that are stored like any other weight need nothing from us.
    "sparsity_config": any_value(
        "global_sparsity sparsity_structure registry_requires_subclass targets ignore"
    )
    | {"format": Matching("dense")},
    # A rotation that was folded into the weights on both of its sides needs nothing either.
    "transform_config": {
        "config_groups": Each(
            any_value("type randomize requires_grad head_dim precision")
            | {"apply": any_value("targets ignore inverse") | {"location": Matching("weight_(in|out)put")}}
        )
    },
}
MODELOPT_MODULE = HARMLESS | {
    "quant_algo": Matching(
        "mixed_precision|fp8(_per_channel_per_token|_pb_wo)?|mxfp8|(w4a16_)?nvfp4|w4a8_(nvfp4|mxfp4)_fp8|mxfp4|"
        "w8a16"
    ),
}
MODELOPT: Table = MODELOPT_MODULE | {
    "quantized_layers": Each(MODELOPT_MODULE),
    "config_groups": Each(COMPRESSED_GROUP),
}

# By `quant_method`.
TABLES: dict[str, Table] = {
    "gptq": INTEGERS,
    "auto-round": AUTO_ROUND,
    "awq": INTEGERS,
    "fp8": FP8,
    "modelopt": MODELOPT,
    "compressed-tensors": COMPRESSED,
    "mxfp4": HARMLESS,
}


def check_entries(value: Any, rule: Matching | Each | Table, path: str = "") -> None:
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
            if item is None or item is False or item in ({}, []):  # it asks for nothing
                continue
            if inner is None:
                raise CandelabraError(
                    f"the quantization config's entry `{where}` is not supported. It may change what the "
                    "weights mean, so they cannot be served without it"
                )
            check_entries(item, inner, where)
