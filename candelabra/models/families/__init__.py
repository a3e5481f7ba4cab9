"""The architectures. All are one decoder; this is what their configs leave unsaid."""

from dataclasses import dataclass, field, replace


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
    partial_rotary: bool = False  # rope may turn only a part of each head
    # The length that YaRN stretches from, where `max_position_embeddings` is not that length.
    trained_contexts: dict[int, int] = field(default_factory=dict)
    hybrid: bool = False  # most layers are Gated DeltaNet
    has_vision: bool = False  # it may have a vision tower
    moe: MoeNames | None = None
    unused: tuple[str, ...] = ()  # prefixes of the tensors that generating text does not need


# Its configs add room for a prompt of 8,192 tokens to the 32,768 that it was trained on.
QWEN3 = Family(qk_norm=True, trained_contexts={40960: 32768})
QWEN3_5 = Family(
    qk_norm=True,
    gated_attention=True,
    norm_offset=1.0,
    partial_rotary=True,
    hybrid=True,
    has_vision=True,
    unused=("model.visual.", "visual.", "mtp."),
)

# By `model_type`.
FAMILIES = {
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": replace(QWEN3_5, moe=MoeNames()),
    "qwen3": QWEN3,
    "qwen3_moe": replace(QWEN3, moe=MoeNames()),
    "qwen2": Family(qkv_bias=True),
    "llama": Family(),
    "mistral": Family(),
    "ministral": Family(),  # what transformers makes of a Mistral with `layer_types`
    "granite": Family(),
    "granitemoe": Family(moe=MoeNames("block_sparse_moe", "router.layer", "input_linear", "output_linear")),
}
