"""The work of each op in torch's own operators, on 16-bit weights and with keys and values in one piece."""

import torch
import torch.nn.functional as F

from benchmarks.gpu.clock import REHEARSING, seconds

LAYERS = 1 if REHEARSING else 8  # copies of the operands, which together outgrow the card's cache
LARGE = 1 << 26  # weights in a matrix that outgrows it alone


def seconds_for(ops, op, arguments, context):
    """None where torch has nothing like it."""
    out = arguments[0]
    large = op.endswith("linear") and out.shape[1] * arguments[1].shape[1] > LARGE
    steps = [
        _equivalent(ops, op, arguments, context)
        for _ in range(1 if large or op == "add_norm_mlp" else LAYERS)
    ]
    if steps[0] is None:
        return None

    def all_layers():
        for step in steps:
            step()

    all_layers()  # libraries set themselves up on first use, which a capture forbids
    return seconds(all_layers if REHEARSING else ops.record(all_layers)) / len(steps)


def _equivalent(ops, op, arguments, context):
    def random(*shape):
        return torch.randn(shape, dtype=ops.dtype, device=ops.device)

    def mlp(x, width):
        gate_up, down = random(2 * width, x.shape[1]), random(x.shape[1], width)

        def step():
            gate, up = F.linear(x, gate_up).chunk(2, -1)
            return F.linear(F.silu(gate) * up, down)

        return step

    match op, arguments:
        case "linear" | "add_norm_linear", (out, x, *_):  # with no norm
            weight = random(out.shape[1], x.shape[1])
            return lambda: F.linear(x, weight)
        case "add_norm_mlp", (_, x, _, ours):
            return mlp(x, ours.width)
        case "add_norm_moe", (_, x, _, moe):  # a dense MLP of the same arithmetic, with no norm or routing
            return mlp(x, moe.top_k * moe.experts.width + moe.shared.width)
        case "add_norm", (out, residual, _, _, weight, eps):
            return lambda: F.rms_norm(residual + out, weight.shape, weight, eps).to(out.dtype)
        case "attention", (out, _, layer, _, _):
            q = random(1, layer.heads, len(out), layer.dim)
            k, v = random(2, 1, layer.kv_heads, context, layer.dim)
            return lambda: F.scaled_dot_product_attention(q, k, v, is_causal=len(out) > 1, enable_gqa=True)
        case "sample_top_k", (logits, *_):

            def step():
                chances = logits.topk(20).values.softmax(-1)
                kept = chances * (chances.cumsum(-1) - chances < 0.95)
                return (kept / torch.empty_like(kept).exponential_()).argmax(-1)

            return step
    return None
