"""The `quantization_config` of each quantized upload. Those of the 27B model list modules one by one."""

from testkit.configs.sizes import DENSE, UNQUANTIZED

LAYERS = [f"model.language_model.layers.{index}" for index in range(DENSE["num_hidden_layers"])]
ATTENTION = [f"{layer}.self_attn" for layer in LAYERS[3::4]]
DELTA_NETS = [f"{layer}.linear_attn" for layer in LAYERS if layer not in LAYERS[3::4]]


def within(parents, children):
    """The full name of each child in each parent. `children` has spaces between its names."""
    return [f"{parent}.{child}" for parent in parents for child in children.split()]


GPTQ = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "desc_act": False,
    "damp_percent": 0.01,
    "static_groups": False,
    "true_sequential": True,
    "modules_to_not_convert": [],
    "dynamic": {"lm_head": {}, "model.language_model.embed_tokens": {}}
    | {f"-:.*{part}.*": {} for part in (*UNQUANTIZED, "visual")},
}

AUTO_ROUND = {
    "quant_method": "auto-round",
    "packing_format": "auto_round:auto_gptq",
    "bits": 4,
    "data_type": "int",
    "group_size": 128,
    "sym": True,
    "block_name_to_quantize": ["model.language_model.layers", "mtp.layers"],
    "extra_config": {
        module: {"bits": 16, "data_type": "fp"}
        for module in [*within(DELTA_NETS, "in_proj_a in_proj_b"), "mtp.fc"]
    },
}


def tower_modules(tower, qkv):
    blocks = [f"{tower}.blocks.{index}" for index in range(27)]
    mergers = [f"{tower}.merger", *(f"{tower}.deepstack_merger_list.{index}" for index in range(3))]
    return [
        tower,
        *within([tower], "patch_embed.proj pos_embed"),
        *within(blocks, f"attn.{qkv} attn.proj mlp.linear_fc1 mlp.linear_fc2"),
        *within(mergers, "norm linear_fc1 linear_fc2"),
    ]


# The upload also lists modules that the model does not have. One is `mlp.gate`, a prefix of the name of a
# module that is quantized.
BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": [
        "lm_head",
        "model.embed_tokens",
        *within(
            [*LAYERS, "mtp.layers.0"],
            "input_layernorm post_attention_layernorm mlp.gate mlp.shared_expert_gate",
        ),
        *within([*ATTENTION, "mtp.layers.0.self_attn"], "q_norm k_norm"),
        *within(DELTA_NETS, "in_proj_a in_proj_b in_proj_ba conv1d A_log dt_bias norm"),
        *within(["mtp"], "fc norm pre_fc_norm_embedding pre_fc_norm_hidden"),
        *tower_modules("model.visual", "qkv"),
        *tower_modules("visual", "qkv_proj"),
    ],
}

MIXER_PROJECTIONS = [
    *within(DELTA_NETS, "in_proj_qkv in_proj_z out_proj"),
    *within(ATTENTION, "q_proj k_proj v_proj o_proj"),
]
MLPS_AND_HEAD = [*within(LAYERS, "mlp.gate_proj mlp.up_proj mlp.down_proj"), "lm_head"]
STATIC_FP8 = {"type": "float", "num_bits": 8, "dynamic": False}
MODELOPT = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "producer": {"name": "modelopt", "version": "0.45.0"},
    "ignore": ["mtp*", "mtp.layers.0*"],
    "kv_cache_scheme": STATIC_FP8,
    "config_groups": {
        "group_0": {"targets": MIXER_PROJECTIONS, "weights": STATIC_FP8, "input_activations": STATIC_FP8},
        "group_1": {"targets": MLPS_AND_HEAD, "weights": STATIC_FP8 | {"num_bits": 4, "group_size": 16}},
    },
    "quantized_layers": {module: {"quant_algo": "FP8"} for module in MIXER_PROJECTIONS}
    | {module: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for module in MLPS_AND_HEAD},
}
HF_QUANT_CONFIG = {  # ModelOpt says the same again, in a file of its own
    "producer": MODELOPT["producer"],
    "quantization": {
        "quant_algo": MODELOPT["quant_algo"],
        "kv_cache_quant_algo": "FP8",
        "quantized_layers": MODELOPT["quantized_layers"],
        "exclude_modules": MODELOPT["ignore"],
    },
}
