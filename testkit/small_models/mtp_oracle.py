"""Qwen's multi-token prediction head in plain torch: the oracle for it, as transformers has none.

Row i of the head takes the main model's output at i, after the final norm, and token i + 1. It runs at
position i and predicts token i + 2. A deeper draft takes the head's own output, at the next position.
"""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

EMBEDDING = "model.language_model.embed_tokens.weight"
LAYER = "mtp.layers.0"


class MtpOracle:
    def __init__(self, tensors, config):
        """`tensors` are unquantized and have a checkpoint's names; `config` is its `text_config`."""
        self.tensors, self.config = tensors, config
        self._embedding = tensors[EMBEDDING if EMBEDDING in tensors else "model.embed_tokens.weight"]

    @classmethod
    def load(cls, folder):
        tensors = {}
        for file in folder.glob("*.safetensors"):
            tensors |= {name: tensor.float() for name, tensor in load_file(file).items()}
        config = json.loads((folder / "config.json").read_text())
        return cls(tensors, config.get("text_config", config))

    def step(self, tokens, hidden, positions, past=None, visible=None):
        """tokens [T], hidden [T, H], positions [T] -> output [T, H], and the `past` of the next step.

        `visible` [T, rows in past + T] says which rows each row attends to: by default, those up to itself.
        With images, `tokens` are embeddings [T, H], and `positions` are [3, T].
        """
        embedded = tokens if tokens.is_floating_point() else F.embedding(tokens, self._embedding)
        embedded = self._norm("mtp.pre_fc_norm_embedding", embedded)
        x = self._linear("mtp.fc", torch.cat((embedded, self._norm("mtp.pre_fc_norm_hidden", hidden)), -1))
        mixed, past = self._attention(self._norm(f"{LAYER}.input_layernorm", x), positions, past, visible)
        x = x + mixed
        x = x + self._feed_forward(self._norm(f"{LAYER}.post_attention_layernorm", x))
        return self._norm("mtp.norm", x), past

    def logits(self, output):
        return output @ self.tensors.get("lm_head.weight", self._embedding).T

    def draft(self, tokens, hidden, depth):
        """tokens [T + 1], hidden [T, H] -> logits [depth, vocabulary] of the greedy drafts after `tokens`."""
        tokens, positions, past, drafts = tokens[1:], torch.arange(len(hidden)), None, []
        for _ in range(depth):
            output, past = self.step(tokens, hidden, positions, past)
            drafts.append(self.logits(output[-1:]))
            tokens, hidden, positions = drafts[-1].argmax(-1), output[-1:], positions[-1:] + 1
        return torch.cat(drafts)

    def _linear(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"])

    def _norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], 1 + self.tensors[f"{name}.weight"], self.config["rms_norm_eps"])

    def _rotate(self, x, positions):  # [heads, T, width]
        rope = self.config["rope_parameters"]
        half = int(x.shape[-1] * rope["partial_rotary_factor"]) // 2
        positions = positions.expand(3, -1)[torch.arange(half) % 3].T
        angles = positions * rope["rope_theta"] ** (-torch.arange(half) / half)
        cos, sin = angles.cos(), angles.sin()
        first, second, rest = x.tensor_split((half, 2 * half), -1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), -1)

    def _attention(self, x, positions, past, visible):
        name, width = f"{LAYER}.self_attn", self.config["head_dim"]

        def heads(part, width):
            return self._linear(f"{name}.{part}_proj", x).unflatten(-1, (-1, width)).transpose(0, 1)

        queries, gates = heads("q", 2 * width).chunk(2, -1)
        queries = self._rotate(self._norm(f"{name}.q_norm", queries), positions)
        keys = self._rotate(self._norm(f"{name}.k_norm", heads("k", width)), positions)
        values = heads("v", width)
        if past is not None:
            keys, values = torch.cat((past[0], keys), 1), torch.cat((past[1], values), 1)
        if visible is None:
            visible = torch.ones(len(x), keys.shape[1], dtype=torch.bool).tril(keys.shape[1] - len(x))
        mixed = F.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, enable_gqa=True
        )
        gated = mixed[0] * gates.sigmoid()
        return self._linear(f"{name}.o_proj", gated.transpose(0, 1).flatten(1)), (keys, values)

    def _mlp(self, name, x):
        inner = F.silu(self._linear(f"{name}.gate_proj", x)) * self._linear(f"{name}.up_proj", x)
        return self._linear(f"{name}.down_proj", inner)

    def _expert(self, index, x):
        name = f"{LAYER}.mlp.experts"
        if f"{name}.gate_up_proj" not in self.tensors:
            return self._mlp(f"{name}.{index}", x)
        gate, up = F.linear(x, self.tensors[f"{name}.gate_up_proj"][index]).chunk(2, -1)
        return F.linear(F.silu(gate) * up, self.tensors[f"{name}.down_proj"][index])

    def _feed_forward(self, x):
        name = f"{LAYER}.mlp"
        if f"{name}.gate.weight" not in self.tensors:
            return self._mlp(name, x)
        scores, chosen = self._linear(f"{name}.gate", x).topk(self.config["num_experts_per_tok"])
        y = self._linear(f"{name}.shared_expert_gate", x).sigmoid() * self._mlp(f"{name}.shared_expert", x)
        for index in chosen.unique().tolist():
            y = y + (scores.softmax(-1) * (chosen == index)).sum(-1, keepdim=True) * self._expert(index, x)
        return y
