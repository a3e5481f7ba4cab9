"""What a config.json says about a model, in one form for every architecture."""

from dataclasses import dataclass
from math import isqrt
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from candelabra.errors import CandelabraError
from candelabra.files import read_image_settings, read_json
from candelabra.models.families import FAMILIES, Family

T = TypeVar("T")
QUANTIZATION_FILES = {
    "quantization_config.json": "auto-round",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
ROPE_NUMBERS = (
    *("rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("beta_fast", "beta_slow", "attention_factor", "low_freq_factor", "high_freq_factor"),
)
MOST_LAYERS = 4096
METHOD_ALIASES = {"auto_round": "auto-round", "intel/auto-round": "auto-round", "fbgemm_fp8": "fp8"}


@dataclass(frozen=True)
class DeltaConfig:
    key_heads: int
    value_heads: int
    dim: int


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    top_k: int
    width: int
    shared_width: int
    renormalize: bool


@dataclass(frozen=True)
class LayerConfig:
    delta: DeltaConfig | None  # None: attention
    window: int
    moe: MoeConfig | None  # None: a dense MLP


@dataclass(frozen=True)
class VisionConfig:
    depth: int
    width: int
    heads: int
    mlp_width: int
    patch: int  # pixels along a patch's side
    frames: int  # in a patch
    merge: int  # patches along a token's side
    places: int  # along a side of the table of position embeddings
    theta: float
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]

    @property
    def token_side(self) -> int:
        return self.patch * self.merge


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    vocab: int
    hidden: int
    layers: list[LayerConfig]
    heads: int
    kv_heads: int
    head_dim: int
    attention_bias: bool
    mlp_width: int
    eps: float
    context: int
    tied: bool
    rope: dict[str, Any]
    quantization: dict[str, Any]
    # Granite scales four things that other models leave alone.
    embedding_scale: float
    residual_scale: float
    attention_scale: float
    logit_scale: float
    vision: VisionConfig | None


class Entries:
    """Typed access to a config, with errors that name the entry."""

    def __init__(self, values: dict[str, Any], path: Path) -> None:
        self.values, self.path = values, path

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        value = self.values.get(name)
        if value is None and default is None:
            raise CandelabraError(f"{self.path} lacks `{name}`")
        try:
            return msgspec.convert(default if value is None else value, kind)
        except (msgspec.ValidationError, UnicodeEncodeError) as error:
            raise CandelabraError(f"{self.path}: `{name}` is {value!r}. {error}") from None

    def size(self, name: str, default: int | None = None) -> int:
        value = self.get(name, int, default)
        self.positive(name, default)
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.get(name, float, default)
        self.require(value > 0, f"`{name}` is {value:g}, and must be positive")
        self.require(value < 2**31 or (name == "rope_theta" and value < 1e38), f"`{name}` is too large")
        return value

    def require(self, condition: bool, what: str) -> None:
        if not condition:
            raise CandelabraError(f"{self.path}: {what}")


def read_config(folder: Path, yarn_factor: float | None = None) -> ModelConfig:
    path = folder / "config.json"
    outer = read_json(path)
    kind = str(outer.get("model_type"))
    family = FAMILIES.get(kind.removesuffix("_text"))
    if family is None:
        raise CandelabraError(f"{path}: the architecture `{kind}` is not one of {', '.join(FAMILIES)}")
    text = Entries(outer, path).get("text_config", dict, {})
    entries = Entries(outer | text, path)
    activation = entries.get("hidden_act", str, "silu")
    entries.require(activation in ("silu", "swish"), f"the activation `{activation}` is not supported")
    hidden, heads = entries.size("hidden_size"), entries.size("num_attention_heads")
    kv_heads, head_dim = entries.size("num_key_value_heads", heads), entries.size("head_dim", hidden // heads)
    entries.require(heads % kv_heads == 0, f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
    layers = _layers(entries, family)
    rope, context = _rope(entries, family, yarn_factor), entries.size("max_position_embeddings")
    if yarn_factor:  # the config's own context may be stretched already
        context = rope.get("original_max_position_embeddings") or context
    return ModelConfig(
        family=family,
        vocab=entries.size("vocab_size"),
        hidden=hidden,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        attention_bias=family.qkv_bias or entries.get("attention_bias", bool, False),
        mlp_width=0 if all(layer.moe for layer in layers) else entries.size("intermediate_size"),
        eps=entries.get("rms_norm_eps", float, 1e-6),
        context=context,
        tied=Entries(text | outer, path).get("tie_word_embeddings", bool, False),
        rope=rope,
        quantization=_quantization(entries),
        embedding_scale=entries.get("embedding_multiplier", float, 1.0),
        residual_scale=entries.get("residual_multiplier", float, 1.0),
        attention_scale=entries.get("attention_multiplier", float, head_dim**-0.5),
        logit_scale=1 / entries.positive("logits_scaling", 1.0),
        vision=_vision(entries) if family.sees else None,
    )


def _vision(outer: Entries) -> VisionConfig | None:
    entries = Entries(outer.get("vision_config", dict, {}), outer.path)
    if not entries.values or outer.get("language_model_only", bool, False):
        return None
    width, heads = entries.size("hidden_size"), entries.size("num_heads")
    patch, merge = entries.size("patch_size", 16), entries.size("spatial_merge_size", 2)
    entries.require(width % (4 * heads) == 0, f"a vision tower {width} wide cannot have {heads} heads")
    entries.require(merge == 2, f"`spatial_merge_size` is {merge}, and only 2 is supported")
    processor, colours = Entries(*read_image_settings(outer.path.parent)), tuple[float, float, float]
    side = processor.size("patch_size", 16) * processor.size("merge_size", 2)
    processor.require(
        side == patch * merge, f"a token is {side} pixels wide, and {patch * merge} in config.json"
    )
    return VisionConfig(
        depth=entries.size("depth"),
        width=width,
        heads=heads,
        mlp_width=entries.size("intermediate_size"),
        patch=patch,
        frames=entries.size("temporal_patch_size", 2),
        merge=merge,
        places=isqrt(entries.size("num_position_embeddings", 2304)),
        theta=Entries(entries.get("rope_parameters", dict, {}), outer.path).positive("rope_theta", 10000.0),
        mean=processor.get("image_mean", colours, (0.5, 0.5, 0.5)),
        deviation=processor.get("image_std", colours, (0.5, 0.5, 0.5)),
    )


def _layers(entries: Entries, family: Family) -> list[LayerConfig]:
    count = entries.size("num_hidden_layers")
    entries.require(
        count <= MOST_LAYERS, f"`num_hidden_layers` is {count}, and at most {MOST_LAYERS} are supported"
    )
    slides = entries.get("use_sliding_window", bool, family.slides)
    window = entries.get("sliding_window", int, 0) if slides else 0

    def usual_kind(index: int) -> str:
        if family.hybrid and (index + 1) % entries.size("full_attention_interval", 4):
            return "linear_attention"
        return "sliding_attention" if index >= entries.get("max_window_layers", int, 0) else "full_attention"

    kinds = entries.get("layer_types", list[str], [usual_kind(index) for index in range(count)])
    entries.require(len(kinds) == count, f"`layer_types` has {len(kinds)} entries for {count} layers")
    unknown = set(kinds) - {"linear_attention", "sliding_attention", "full_attention"}
    entries.require(not unknown, f"layers of type {', '.join(unknown)} are not supported")
    dense, step = entries.get("mlp_only_layers", list[int], []), entries.size("decoder_sparse_step", 1)
    return [
        LayerConfig(
            delta=_delta(entries) if kind == "linear_attention" else None,
            window=window if kind == "sliding_attention" else 0,
            moe=_moe(entries, family) if family.moe and i not in dense and (i + 1) % step == 0 else None,
        )
        for i, kind in enumerate(kinds)
    ]


def _delta(entries: Entries) -> DeltaConfig:
    keys, values = entries.size("linear_num_key_heads"), entries.size("linear_num_value_heads")
    dim = entries.size("linear_key_head_dim")
    entries.require(values % keys == 0, f"{values} DeltaNet value heads cannot share {keys} key heads evenly")
    entries.require(entries.size("linear_value_head_dim") == dim, "DeltaNet keys and values differ in width")
    entries.require(entries.size("linear_conv_kernel_dim", 4) == 4, "the convolution must have 4 taps")
    return DeltaConfig(keys, values, dim)


def _moe(entries: Entries, family: Family) -> MoeConfig:
    def either(first: str, second: str) -> int:
        return entries.size(first if first in entries.values else second)

    experts, top_k = either("num_local_experts", "num_experts"), entries.size("num_experts_per_tok")
    entries.require(top_k <= experts, f"a token cannot use {top_k} of {experts} experts")
    return MoeConfig(
        experts=experts,
        top_k=top_k,
        width=either("moe_intermediate_size", "intermediate_size"),
        shared_width=entries.get("shared_expert_intermediate_size", int, 0),
        renormalize=entries.get("norm_topk_prob", bool, family.renormalize),
    )


def _rope(entries: Entries, family: Family, yarn_factor: float | None) -> dict[str, Any]:
    """transformers 4 spread these over the config; transformers 5 keeps them together."""
    older = {
        "rope_theta": entries.get("rope_theta", float, 10000.0),
        "partial_rotary_factor": entries.get("partial_rotary_factor", float, family.rotary_share),
    }
    newer = entries.get("rope_parameters", dict, {}) | entries.get("rope_scaling", dict, {})
    rope = older | {name: value for name, value in newer.items() if value is not None}
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    for name in ROPE_NUMBERS:
        Entries(rope, entries.path).positive(name, 1.0)
    entries.require(rope["rope_theta"] > 1, "`rope_theta` must be more than 1")
    for name in "mscale", "mscale_all_dim":
        entries.require(
            Entries(rope, entries.path).get(name, float, 0.0) >= 0, f"`{name}` must not be negative"
        )
    if not yarn_factor:
        return rope
    # The factor takes the place of one that YaRN has already. On top of another scaling it means nothing.
    entries.require(
        rope["rope_type"] in ("default", "mrope", "yarn"),
        f"the model has `{rope['rope_type']}` rope scaling, which --yarn-scaling-factor cannot stretch",
    )
    return rope | {"rope_type": "yarn", "factor": yarn_factor, "attention_factor": None}


def _quantization(entries: Entries) -> dict[str, Any]:
    """config.json is the most complete where it has it. Older tools wrote only a file of their own."""
    config = entries.get("quantization_config", dict, {}) or entries.get("compression_config", dict, {})
    for name, method in QUANTIZATION_FILES.items():
        if not config and (path := entries.path.with_name(name)).exists():
            separate = read_json(path)
            config = {"quant_method": method} | Entries(separate, path).get("quantization", dict, separate)
    if not config:
        return {}
    method = str(config.get("quant_method") or "modelopt" * ("quant_algo" in config)).lower()
    entries.require(
        bool(method), "its quantization names no `quant_method`; MLX's, for one, is not supported"
    )
    return config | {"quant_method": METHOD_ALIASES.get(method, method)}
