"""Checkpoints of a few tensors, and what the loader makes of them, as dense matrices."""

import json

import torch
from safetensors.torch import save_file

from candelabra.arithmetic import ceil_div
from candelabra.comm.collectives import Alone
from candelabra.models.config import read_config
from candelabra.models.decoder import Decoder
from candelabra.models.weights.isq.recipe import recipe_for
from candelabra.models.weights.loader import Loader
from candelabra.models.weights.opening import open_weights
from candelabra.ops.reference.backend import ReferenceOps
from candelabra.pretrained.sources import open_source

HIDDEN = 192
CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": HIDDEN,
    "intermediate_size": 320,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "max_position_embeddings": 128,
}


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def write_checkpoint(folder, tensors, quantization=None, **changes):
    save_file({name: t.clone().contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    return write_config(folder, quantization_config=quantization, **changes)


def llama_tensors():
    """All that `CONFIG` needs but the head."""
    shapes = {"embed_tokens": (64, HIDDEN), "norm": (HIDDEN,), "layers.0.mlp.down_proj": (HIDDEN, 320)}
    shapes |= {f"layers.0.mlp.{part}_proj": (320, HIDDEN) for part in ("gate", "up")}
    shapes |= {f"layers.0.self_attn.{part}_proj": (HIDDEN, HIDDEN) for part in "qkvo"}
    shapes |= {f"layers.0.{part}_layernorm": (HIDDEN,) for part in ("input", "post_attention")}
    return {f"model.{name}.weight": torch.randn(shape).bfloat16() for name, shape in shapes.items()}


def loader(folder, rank=0, ranks=1, ops=None, isq=None):
    config = read_config(folder)
    return Loader(
        config,
        open_weights(open_source(folder), config),
        ops or ReferenceOps(),
        rank,
        ranks,
        recipe_for(isq, config),
    )


def load_model(load, drafts=0):
    model = Decoder(load, Alone(), drafts)
    load.source.finish()
    return model


def random_matrix(*shape):
    """Rows and runs of columns differ in size, so that a scale from the wrong place shows."""
    runs = torch.rand(ceil_div(shape[-1], 16)).repeat_interleave(16)[: shape[-1]] + 0.3
    return torch.randn(shape) * (torch.rand(*shape[:-1], 1) + 0.3) * runs * 0.03


def dense(weight, inputs):
    """The matrix that a `Weight` multiplies `inputs` inputs by."""
    values = weight.dequantize()
    if weight.perm is None:
        return values
    places = (weight.perm.long() % (inputs + 1))[..., None, :].expand_as(values)
    return torch.zeros(*values.shape[:-1], inputs + 1).scatter_add(-1, places, values)[..., :-1]


def assert_equal(found, meant, rounding=1e-6):
    torch.testing.assert_close(found, meant, rtol=rounding, atol=0)
