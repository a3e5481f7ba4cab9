"""A model's config, as transformers resolved it, in one form for every architecture."""

from dataclasses import dataclass
from math import isclose, isqrt
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from candelabra.errors import CandelabraError
from candelabra.models.families import FAMILIES, Family
from candelabra.pretrained.resolved import Resolved
from candelabra.pretrained.sources import open_source

T = TypeVar("T")
ROPE_NUMBERS = (
    *("rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("beta_fast", "beta_slow", "attention_factor", "low_freq_factor", "high_freq_factor"),
)
# What the tower does to pixels. A processor that asks for anything else is refused.
PIXEL_STEPS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "do_resize": True,
    "resample": 3,  # bicubic
    "do_rescale": True,
    "do_normalize": True,
}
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
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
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
    return make_config(open_source(folder).resolve(), folder, yarn_factor)


def make_config(resolved: Resolved, folder: Path, yarn_factor: float | None) -> ModelConfig:
    """An entry has a default here only for the architectures that do not have it at all."""
    entries = Entries(resolved.text_config, folder / "config.json")
    family = FAMILIES.get(resolved.model_type.removesuffix("_text"))
    if family is None:
        raise CandelabraError(
            f"{entries.path}: the architecture `{resolved.model_type}` is not one of {', '.join(FAMILIES)}"
        )
    activation = entries.get("hidden_act", str)
    entries.require(activation in ("silu", "swish"), f"the activation `{activation}` is not supported")
    hidden, heads = entries.size("hidden_size"), entries.size("num_attention_heads")
    kv_heads, head_dim = entries.size("num_key_value_heads"), entries.size("head_dim", hidden // heads)
    entries.require(heads % kv_heads == 0, f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
    layers = _layers(entries, family)
    rope, context = _rope(entries, family), entries.size("max_position_embeddings")
    if yarn_factor:
        rope = _stretched(rope, entries, family, yarn_factor)
        context = rope["original_max_position_embeddings"]  # the config's own may be stretched already
    attention_bias = entries.get("attention_bias", bool, False)
    vision = _vision(resolved, folder) if family.has_vision else None
    if vision:
        _check_image_axes(Entries(rope, entries.path), int(head_dim * rope["partial_rotary_factor"]) // 2)
    return ModelConfig(
        family=family,
        vocab=entries.size("vocab_size"),
        hidden=hidden,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        qkv_bias=family.qkv_bias or attention_bias,
        output_bias=attention_bias,
        mlp_bias=entries.get("mlp_bias", bool, False),
        mlp_width=0 if all(layer.moe for layer in layers) else entries.size("intermediate_size"),
        eps=entries.get("rms_norm_eps", float),
        context=context,
        tied=entries.get("tie_word_embeddings", bool),
        rope=rope,
        quantization=_quantization(Entries(resolved.quantization, entries.path)),
        embedding_scale=entries.get("embedding_multiplier", float, 1.0),
        residual_scale=entries.get("residual_multiplier", float, 1.0),
        attention_scale=entries.get("attention_multiplier", float, head_dim**-0.5),
        logit_scale=1 / entries.positive("logits_scaling", 1.0),
        vision=vision,
    )


def _vision(resolved: Resolved, folder: Path) -> VisionConfig | None:
    if resolved.vision_config is None:
        return None
    entries = Entries(resolved.vision_config, folder / "config.json")
    width, heads = entries.size("hidden_size"), entries.size("num_heads")
    patch, merge = entries.size("patch_size"), entries.size("spatial_merge_size")
    activation = entries.get("hidden_act", str)
    rope = Entries(entries.get("rope_parameters", dict), entries.path)
    entries.require(width % (4 * heads) == 0, f"a vision tower {width} wide cannot have {heads} heads")
    entries.require(merge == 2, f"`spatial_merge_size` is {merge}, and only 2 is supported")
    entries.require(
        activation == "gelu_pytorch_tanh", f"the vision activation `{activation}` is not supported"
    )
    entries.require(rope.get("rope_type", str) == "axial", "the vision tower's `rope_type` must be `axial`")

    # A folder without a processor's file gets the values that every Qwen3.5 upload has.
    processor = Entries(resolved.image_processor or {}, folder / "preprocessor_config.json")
    for name, served in PIXEL_STEPS.items():
        asked = processor.values.get(name, served)
        processor.require(asked == served, f"`{name}` is {asked!r}, and only {served!r} is supported")
    factor = processor.get("rescale_factor", float, 1 / 255)
    processor.require(isclose(255 * factor, 1, rel_tol=1e-4), "`rescale_factor` must be 1/255")
    side = processor.size("patch_size", 16) * processor.size("merge_size", 2)
    processor.require(
        side == patch * merge,
        f"by `patch_size` and `merge_size` a token is {side} pixels wide, and {patch * merge} in config.json",
    )
    colours: type[tuple[float, float, float]] = tuple[float, float, float]
    return VisionConfig(
        depth=entries.size("depth"),
        width=width,
        heads=heads,
        mlp_width=entries.size("intermediate_size"),
        patch=patch,
        frames=entries.size("temporal_patch_size"),
        merge=merge,
        places=isqrt(entries.size("num_position_embeddings")),
        theta=rope.positive("rope_theta"),
        mean=processor.get("image_mean", colours, (0.5, 0.5, 0.5)),
        deviation=processor.get("image_std", colours, (0.5, 0.5, 0.5)),
    )


def _check_image_axes(rope: Entries, frequencies: int) -> None:
    """The kernels give the frequencies to an image's time, row and column in turn, up to the last one."""
    _, *sections = rope.get("mrope_section", tuple[int, int, int], (11, 11, 10))
    for axis, section in enumerate(sections, start=1):
        needed = len(range(axis, frequencies, 3))
        rope.require(section >= needed, f"entry {axis} of `mrope_section` must be at least {needed}")


def _layers(entries: Entries, family: Family) -> list[LayerConfig]:
    count, window = entries.size("num_hidden_layers"), entries.get("sliding_window", int, 0)
    # In an architecture without `layer_types`, a window holds for every layer.
    kinds = entries.get(
        "layer_types", list[str], ["sliding_attention" if window else "full_attention"] * count
    )
    entries.require(len(kinds) == count, f"`layer_types` has {len(kinds)} entries for {count} layers")
    unknown = set(kinds) - {"full_attention", "linear_attention" if family.hybrid else "sliding_attention"}
    entries.require(not unknown, f"layers of type {', '.join(unknown)} are not supported")
    dense, step = entries.get("mlp_only_layers", list[int], []), entries.size("decoder_sparse_step", 1)
    return [
        LayerConfig(
            delta=_delta(entries) if kind == "linear_attention" else None,
            window=entries.size("sliding_window") if kind == "sliding_attention" else 0,
            moe=_moe(entries) if family.moe and i not in dense and (i + 1) % step == 0 else None,
        )
        for i, kind in enumerate(kinds)
    ]


def _delta(entries: Entries) -> DeltaConfig:
    keys, values = entries.size("linear_num_key_heads"), entries.size("linear_num_value_heads")
    dim = entries.size("linear_key_head_dim")
    entries.require(values % keys == 0, f"{values} DeltaNet value heads cannot share {keys} key heads evenly")
    entries.require(entries.size("linear_value_head_dim") == dim, "DeltaNet keys and values differ in width")
    entries.require(entries.size("linear_conv_kernel_dim") == 4, "the convolution must have 4 taps")
    return DeltaConfig(keys, values, dim)


def _moe(entries: Entries) -> MoeConfig:
    def either(first: str, second: str) -> int:
        return entries.size(first if first in entries.values else second)

    experts, top_k = either("num_local_experts", "num_experts"), entries.size("num_experts_per_tok")
    entries.require(top_k <= experts, f"`num_experts_per_tok` is {top_k}, but there are {experts} experts")
    return MoeConfig(
        experts=experts,
        top_k=top_k,
        width=either("moe_intermediate_size", "intermediate_size"),
        shared_width=entries.get("shared_expert_intermediate_size", int, 0),
        renormalize=entries.get("norm_topk_prob", bool, True),
    )


def _rope(entries: Entries, family: Family) -> dict[str, Any]:
    stated = entries.get("rope_parameters", dict)
    rope = {"partial_rotary_factor": 1.0} | {
        name: value for name, value in stated.items() if value is not None
    }
    numbers = Entries(rope, entries.path)
    for name in ROPE_NUMBERS:
        numbers.positive(name, 1.0)
    for name in "mscale", "mscale_all_dim":
        entries.require(numbers.get(name, float, 0.0) >= 0, f"`{name}` must not be negative")
    entries.require(numbers.get("rope_theta", float) > 1, "`rope_theta` must be more than 1")
    entries.require(
        family.partial_rotary or rope["partial_rotary_factor"] == 1,
        "this architecture has no `partial_rotary_factor`",
    )
    return rope | {"rope_type": numbers.get("rope_type", str)}


def _stretched(rope: dict[str, Any], entries: Entries, family: Family, factor: float) -> dict[str, Any]:
    """The factor takes the place of one that YaRN has already. On top of another scaling it means nothing."""
    entries.require(
        rope["rope_type"] in ("default", "yarn"),
        f"the model has `{rope['rope_type']}` rope scaling, which --yarn-scaling-factor cannot stretch",
    )
    context = entries.size("max_position_embeddings")
    trained = rope.get("original_max_position_embeddings") or family.trained_contexts.get(context, context)
    yarn = {"factor": factor, "original_max_position_embeddings": trained, "attention_factor": None}
    return rope | yarn | {"rope_type": "yarn"}


def _quantization(entries: Entries) -> dict[str, Any]:
    config = entries.values
    if not config:
        return {}
    method = str(config.get("quant_method") or "modelopt" * ("quant_algo" in config)).lower()
    entries.require(
        bool(method), "its quantization names no `quant_method`; MLX's, for one, is not supported"
    )
    return config | {"quant_method": METHOD_ALIASES.get(method, method)}
