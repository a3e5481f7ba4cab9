"""The architectures. All are one decoder; this is what their configs leave unsaid."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class MoeNames:
    block: str = "mlp"
    router: str = "gate"
    stacked_gate_up: str = "experts.gate_up_proj"
    stacked_down: str = "experts.down_proj"


@dataclass(frozen=True)
class Family:
    qkv_bias: bool = False
    qk_norm: bool = False
    gated_attention: bool = False
    norm_offset: float = 0.0  # a norm multiplies by this plus its weight
    rotary_share: float = 1.0
    slides: bool = False  # `sliding_window` applies without `use_sliding_window`
    hybrid: bool = False  # most layers are Gated DeltaNet
    sees: bool = False  # it may have a vision tower
    moe: MoeNames | None = None
    renormalize: bool = True
    unused: tuple[str, ...] = ()  # prefixes of the tensors that generating text does not need


QWEN3_5 = Family(
    qk_norm=True,
    gated_attention=True,
    norm_offset=1.0,
    rotary_share=0.25,
    hybrid=True,
    sees=True,
    unused=("model.visual.", "visual.", "mtp."),
)

# By `model_type`.
FAMILIES = {
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": replace(QWEN3_5, moe=MoeNames()),
    "qwen3": Family(qk_norm=True),
    "qwen3_moe": Family(qk_norm=True, moe=MoeNames(), renormalize=False),
    "qwen2": Family(qkv_bias=True),
    "llama": Family(),
    "mistral": Family(slides=True),
    "granite": Family(),
    "granitemoe": Family(moe=MoeNames("block_sparse_moe", "router.layer", "input_linear", "output_linear")),
}
