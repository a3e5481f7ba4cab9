"""Qwen3-Next's fused projections, as quantized uploads store them."""

import pytest
import torch

from candelabra.models.layers.delta_net import DeltaNetMixer
from testkit.small_models.reading import HIDDEN, assert_equal, dense, loader, random_matrix, write_checkpoint
from testkit.small_models.writers import FORMATS

KEYS, VALUES, DIM = 4, 8, 32
NAME = "layer.linear_attn"
CONFIG = {
    "model_type": "qwen3_next",
    "num_key_value_heads": 3,
    "linear_num_key_heads": KEYS,
    "linear_num_value_heads": VALUES,
    "linear_key_head_dim": DIM,
    "linear_value_head_dim": DIM,
}


@pytest.mark.parametrize("name", ["gptq", "gptq act-order", "awq", "block fp8", "modelopt nvfp4"])
def test_each_rank_gets_the_rows_of_its_key_heads_part_by_part(tmp_path, name):
    torch.manual_seed(0)
    config, write = FORMATS[name]
    tensors, qkvz = write(f"{NAME}.in_proj_qkvz", random_matrix(2 * (KEYS + VALUES) * DIM, HIDDEN))
    ba_tensors, ba = write(f"{NAME}.in_proj_ba", random_matrix(2 * VALUES, HIDDEN))
    others = {
        "out_proj.weight": (HIDDEN, VALUES * DIM),
        "conv1d.weight": ((2 * KEYS + VALUES) * DIM, 1, 4),
        "A_log": (VALUES,),
        "dt_bias": (VALUES,),
        "norm.weight": (DIM,),
    }
    tensors |= ba_tensors | {f"{NAME}.{other}": torch.zeros(shape) for other, shape in others.items()}
    write_checkpoint(tmp_path, tensors, config, **CONFIG)
    q, k, v, z = qkvz.unflatten(0, (KEYS, -1)).split([DIM, DIM, 2 * DIM, 2 * DIM], 1)
    b, a = ba.unflatten(0, (KEYS, -1)).chunk(2, 1)

    for rank, keys in enumerate([[0, 1], [2], [3]]):
        load = loader(tmp_path, rank, 3)
        mixer = DeltaNetMixer(load, "layer", load.config.layers[0].mixer)
        found = torch.cat([dense(weight, HIDDEN) for weight in mixer.inputs])
        assert_equal(found, torch.cat([part[keys].flatten(0, 1) for part in (q, k, v, z, b, a)]))
