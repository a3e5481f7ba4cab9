"""The name, type and shape of each tensor in a Qwen3.5 checkpoint, worked out from its config.

It shares no code with the loader, which the tests hold to it. A name may hold `{layer}`, `{expert}` or
`{block}`, and then stands for many tensors.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

LAYER = "model.language_model.layers.{layer}"
MTP_LAYER = "mtp.layers.0"
# The values of `where`: which layers have a tensor. In the vision tower it is `block<DEPTH`.
ONCE, EVERY_LAYER = "-", "all"
ATTENTION_LAYERS, DELTA_NET_LAYERS = "layer%4==3", "layer%4!=3"


class TableRow(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it
    shape: list[int]
    where: str


# Each format takes the rows and columns of a matrix, and gives the type and shape of its tensors by suffix.


def bf16(rows, columns):
    return {"weight": ("BF16", [rows, columns])}


def auto_round_int4(rows, columns):
    groups = columns // 128
    return {
        "qweight": ("I32", [columns // 8, rows]),
        "qzeros": ("I32", [groups, rows // 8]),
        "scales": ("F16", [groups, rows]),
    }


def gptq_int4(rows, columns):
    return auto_round_int4(rows, columns) | {"g_idx": ("I32", [columns])}


def block_fp8(rows, columns):
    return {
        "weight": ("F8_E4M3", [rows, columns]),
        "weight_scale_inv": ("BF16", [rows // 128, columns // 128]),
    }


def modelopt_fp8(rows, columns):
    return {"weight": ("F8_E4M3", [rows, columns]), "weight_scale": ("F32", []), "input_scale": ("F32", [])}


def modelopt_nvfp4(rows, columns):
    return {
        "weight": ("U8", [rows, columns // 2]),
        "weight_scale": ("F8_E4M3", [rows, columns // 16]),
        "weight_scale_2": ("F32", []),
        "input_scale": ("F32", []),
    }


class TensorTable:
    """The rows of one checkpoint's tensors.tsv.

    `format_of` gives the format of a projection by its module's name. With `stacked_experts`, the decoder
    keeps all experts of a layer in two tensors.
    """

    def __init__(self, config: dict, format_of: Callable, stacked_experts: bool = False):
        self._config, self._text = config, config["text_config"]
        self._hidden = self._text["hidden_size"]
        self._format_of, self._stacked_experts = format_of, stacked_experts

    def __iter__(self) -> Iterator[TableRow]:
        vocab, hidden = self._text["vocab_size"], self._hidden
        yield TableRow("model.language_model.embed_tokens.weight", "BF16", [vocab, hidden], ONCE)
        yield TableRow("model.language_model.norm.weight", "BF16", [hidden], ONCE)
        if not self._config["tie_word_embeddings"]:
            yield from self._projection("lm_head", vocab, hidden, ONCE)
        yield from self._delta_net(f"{LAYER}.linear_attn", DELTA_NET_LAYERS)
        yield from self._attention(f"{LAYER}.self_attn", ATTENTION_LAYERS)
        yield from self._norms_and_feed_forward(LAYER, EVERY_LAYER)
        yield from self._mtp_head()
        yield from self._vision_tower("model.visual")

    def _projection(self, module, rows, columns, where):
        for suffix, (dtype, shape) in self._format_of(module)(rows, columns).items():
            yield TableRow(f"{module}.{suffix}", dtype, shape, where)

    def _delta_net(self, module, where):
        text, hidden = self._text, self._hidden
        heads, head_size = text["linear_num_value_heads"], text["linear_value_head_dim"]
        keys, values = text["linear_num_key_heads"] * text["linear_key_head_dim"], heads * head_size
        yield from self._projection(f"{module}.in_proj_qkv", 2 * keys + values, hidden, where)
        yield from self._projection(f"{module}.in_proj_z", values, hidden, where)
        yield from self._projection(f"{module}.out_proj", hidden, values, where)
        for name in "in_proj_a", "in_proj_b":
            yield TableRow(f"{module}.{name}.weight", "BF16", [heads, hidden], where)
        taps = text["linear_conv_kernel_dim"]
        yield TableRow(f"{module}.conv1d.weight", "BF16", [2 * keys + values, 1, taps], where)
        yield TableRow(f"{module}.dt_bias", "BF16", [heads], where)
        dtype = "F32" if "num_experts" in text else "BF16"  # the 35B uploads keep these two in fp32
        yield TableRow(f"{module}.A_log", dtype, [heads], where)
        yield TableRow(f"{module}.norm.weight", dtype, [head_size], where)

    def _attention(self, module, where):
        text, hidden, head_size = self._text, self._hidden, self._text["head_dim"]
        queries, keys = text["num_attention_heads"] * head_size, text["num_key_value_heads"] * head_size
        yield from self._projection(f"{module}.q_proj", 2 * queries, hidden, where)  # with the output gate
        yield from self._projection(f"{module}.k_proj", keys, hidden, where)
        yield from self._projection(f"{module}.v_proj", keys, hidden, where)
        yield from self._projection(f"{module}.o_proj", hidden, queries, where)
        for norm in "q_norm", "k_norm":
            yield TableRow(f"{module}.{norm}.weight", "BF16", [head_size], where)

    def _norms_and_feed_forward(self, layer, where):
        for norm in "input_layernorm", "post_attention_layernorm":
            yield TableRow(f"{layer}.{norm}.weight", "BF16", [self._hidden], where)
        if "num_experts" in self._text:
            yield from self._moe(f"{layer}.mlp", where, stacked=self._stacked_experts and layer == LAYER)
        else:
            yield from self._mlp(f"{layer}.mlp", self._text["intermediate_size"], where)

    def _mlp(self, module, width, where):
        yield from self._projection(f"{module}.gate_proj", width, self._hidden, where)
        yield from self._projection(f"{module}.up_proj", width, self._hidden, where)
        yield from self._projection(f"{module}.down_proj", self._hidden, width, where)

    def _moe(self, module, where, stacked):
        text, hidden = self._text, self._hidden
        experts, width = text["num_experts"], text["moe_intermediate_size"]
        yield TableRow(f"{module}.gate.weight", "BF16", [experts, hidden], where)
        yield TableRow(f"{module}.shared_expert_gate.weight", "BF16", [1, hidden], where)
        yield from self._mlp(f"{module}.shared_expert", text["shared_expert_intermediate_size"], where)
        if stacked:
            yield TableRow(f"{module}.experts.gate_up_proj", "BF16", [experts, 2 * width, hidden], where)
            yield TableRow(f"{module}.experts.down_proj", "BF16", [experts, hidden, width], where)
        else:
            yield from self._mlp(module + ".experts.{expert}", width, where)

    def _mtp_head(self):
        yield TableRow("mtp.fc.weight", "BF16", [self._hidden, 2 * self._hidden], ONCE)
        for norm in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
            yield TableRow(f"mtp.{norm}.weight", "BF16", [self._hidden], ONCE)
        yield from self._attention(f"{MTP_LAYER}.self_attn", ONCE)
        yield from self._norms_and_feed_forward(MTP_LAYER, ONCE)

    def _vision_tower(self, tower):
        def with_bias(name, shape, where=ONCE):
            yield TableRow(f"{tower}.{name}.weight", "BF16", shape, where)
            yield TableRow(f"{tower}.{name}.bias", "BF16", shape[:1], where)

        vision = self._config["vision_config"]
        hidden, width, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
        merged = hidden * vision["spatial_merge_size"] ** 2
        pixels = [vision["in_channels"], vision["temporal_patch_size"], patch, patch]
        yield from with_bias("patch_embed.proj", [hidden, *pixels])
        yield TableRow(f"{tower}.pos_embed.weight", "BF16", [vision["num_position_embeddings"], hidden], ONCE)
        block = {
            "norm1": [hidden],
            "attn.qkv": [3 * hidden, hidden],
            "attn.proj": [hidden, hidden],
            "norm2": [hidden],
            "mlp.linear_fc1": [width, hidden],
            "mlp.linear_fc2": [hidden, width],
        }
        for name, shape in block.items():
            yield from with_bias("blocks.{block}." + name, shape, f"block<{vision['depth']}")
        yield from with_bias("merger.norm", [hidden])
        yield from with_bias("merger.linear_fc1", [merged, merged])
        yield from with_bias("merger.linear_fc2", [vision["out_hidden_size"], merged])
