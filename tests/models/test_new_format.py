"""A format is one file and one line of the registry. Here is one, as docs/formats.md describes it."""

from functools import partial

import pytest
import torch

from candelabra.daemon.memory.planner import Planner
from candelabra.daemon.platforms.cpu import CpuPlatform
from candelabra.errors import CandelabraError
from candelabra.models.config import read_config
from candelabra.models.layers.mlp import load_mlp
from candelabra.models.specs.layer import MlpSpec
from candelabra.models.weights import formats
from candelabra.models.weights.formats.base import PLAIN, QuantMethod, Scheme, TensorLayout
from candelabra.models.weights.formats.entries import HARMLESS, Matching
from candelabra.models.weights.formats.scales import group_size, narrowed
from candelabra.models.weights.generated import Generated
from candelabra.models.weights.shapes import read_shapes
from candelabra.models.weights.stored import Stored
from candelabra.ops.weight import Weight
from candelabra.settings import Settings
from testkit.small_models import reading, writers


class Toy(TensorLayout, QuantMethod):
    """bytes [N, K] uint8, which count from 128, and steps [N, G]."""

    codes = ("bytes",)
    name = "toy"
    entries = HARMLESS | {"rounding": Matching("nearest")}

    def matches(self, tensors):
        return tensors.holds("bytes", torch.uint8)

    def scheme(self, tensors, declared):
        return Scheme("int8", tensors.shape("bytes")[1] // tensors.shape("steps")[1])

    def read(self, tensors, rows, columns, settings):
        words = tensors.open_words("bytes", rows, columns, bits=8)
        scales, gain = narrowed(tensors.read("steps", rows, None))
        group = group_size(tensors.name, columns, scales.shape[-1])
        return Stored(Weight("int8", words, scales, gain=gain), group, fetch=partial(tensors.fetch, "bytes"))

    def declared(self, config, module):
        return Scheme("int8", config["group_size"]) if module.endswith("_proj") else PLAIN


GROUP, WIDTH, MLP = 32, reading.CONFIG["intermediate_size"], "model.layers.0.mlp"
CONFIG = {"quant_method": "toy", "group_size": GROUP, "rounding": "nearest"}


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setattr(formats, "FORMATS", [Toy(), *formats.FORMATS])


def write(folder, config=CONFIG):
    """A Llama with its projections in the toy format. Returns the matrices that they mean."""
    torch.manual_seed(0)
    tensors, meant = reading.llama_tensors(), {}
    for module in [name.removesuffix(".weight") for name in tensors if "_proj" in name]:
        weight = tensors.pop(f"{module}.weight").float()
        codes, _, steps, meant[module] = writers.integers(weight, 8, GROUP, True, torch.float16)
        tensors |= writers.named(module, bytes=codes.to(torch.uint8), steps=steps)
    reading.write_checkpoint(folder, tensors, config, tie_word_embeddings=True)
    return meant


def loaded_bytes(load):
    reading.load_model(load)
    return load.weight_bytes


def test_it_is_refused_until_it_is_registered(tmp_path):
    write(tmp_path)
    with pytest.raises(CandelabraError, match="format `toy` is not one of"):
        reading.loader(tmp_path)


def test_its_entries_are_checked(tmp_path, registered):
    write(tmp_path, CONFIG | {"rounding": "up"})
    with pytest.raises(CandelabraError, match="`rounding` is 'up'"):
        reading.loader(tmp_path)


def test_it_is_loaded_and_sharded(tmp_path, registered):
    meant = write(tmp_path)
    shards = [
        load_mlp(reading.loader(tmp_path, rank, 2), "model.layers.0", MlpSpec(WIDTH)) for rank in range(2)
    ]
    down = torch.cat([shard.down[0].dequantize() for shard in shards], 1)
    reading.assert_equal(down, meant[f"{MLP}.down_proj"])


@pytest.mark.parametrize("by", ["headers", "config"])
def test_it_is_planned(tmp_path, registered, one_core, by):
    """With the weights at hand, the config is made to lie: the headers must decide."""
    write(tmp_path, CONFIG | {"group_size": 0} if by == "headers" else CONFIG)
    really = loaded_bytes(reading.loader(tmp_path))
    if by == "config":
        (tmp_path / "model.safetensors").unlink()
    config, settings = read_config(tmp_path), Settings(model=str(tmp_path), threads=1)
    plan = Planner(CpuPlatform(settings, 0), config, read_shapes(tmp_path, config)).plan(settings, 0)
    assert plan.footprint.weights == pytest.approx(really, rel=0.01)  # it also counts the norms


def test_it_is_generated(tmp_path, registered):
    write(tmp_path)
    real, generated = reading.loader(tmp_path), reading.loader(tmp_path)
    generated.source = Generated(generated.config, "cpu")
    assert loaded_bytes(generated) == loaded_bytes(real)
    weight = generated.source.matrix(f"{MLP}.up_proj", WIDTH, reading.HIDDEN).columns()
    assert (weight.kind, weight.group) == ("int8", GROUP)
    assert 0.7 < weight.dequantize().norm(dim=1).mean() < 1.4
