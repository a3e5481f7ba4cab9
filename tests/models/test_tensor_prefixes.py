"""Fine-tunes save their tensors under many prefixes. Each loads as the clean checkpoint does."""

import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from candelabra.comm.messages import Sampling
from candelabra.errors import CandelabraError
from candelabra.models.config import read_config
from candelabra.models.weights.formats.module_names import with_usual_names
from candelabra.models.weights.shapes import Shapes, read_shapes
from candelabra.ops.reference.backend import ReferenceOps
from candelabra.pretrained.tensor_names import MULTIMODAL_DECODER
from candelabra.runtime.request import Request
from testkit.server.accuracy import random_prompt
from testkit.server.local_rank import Local, load_model
from testkit.small_models import gptq_writer, pictures, reading, small

DECODER, TOWER, MTP, HEAD = "model.language_model.", "model.visual.", "mtp.", "lm_head."
# Each gives the prefixes of the decoder, the tower, the MTP head and the LM head.
LAYOUTS = {
    "the tower in the decoder": (DECODER, f"{DECODER}visual.", MTP, HEAD),
    "three times": (f"{DECODER}language_model.language_model.", f"{DECODER}visual.", MTP, HEAD),
    "vLLM's": ("language_model.model.", "visual.", "language_model.mtp.", "language_model.lm_head."),
    "the inner model": ("language_model.", "visual.", MTP, HEAD),
    "text only": ("model.", TOWER, "model.mtp.", HEAD),
    "the bare decoder": ("", "visual.", MTP, HEAD),
    "all in the decoder": (DECODER, f"{DECODER}visual.", f"{DECODER}mtp.", f"{DECODER}lm_head."),
    **{
        wrapper: tuple(wrapper + prefix for prefix in (DECODER, TOWER, MTP, HEAD))
        for wrapper in ("base_model.model.", "_orig_mod.", "module.", "module._orig_mod.base_model.model.")
    },
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}
SPECIAL, LEFT_PLAIN = f"{DECODER}layers.0.mlp.up_proj", f"{DECODER}layers.1.mlp.up_proj"
OWN_SETTINGS = {"group_size": 32, "sym": False}
NORM = "model.norm.weight"


def moved(name, layout):
    for usual, prefix in zip((DECODER, TOWER, MTP, HEAD), LAYOUTS[layout], strict=True):
        if name.startswith(usual):
            return prefix + name.removeprefix(usual)
    raise AssertionError(name)


def renamed_copy(source, folder, rename):
    def change(tensors):
        renamed = {rename(name): tensor for name, tensor in tensors.items()}
        tensors.clear()
        tensors.update(renamed)

    small.edit_tensors(shutil.copytree(source, folder), change)
    return folder


def dynamic(spell):
    return {f"+:^{re.escape(spell(SPECIAL))}$": OWN_SETTINGS, f"-:{re.escape(spell(LEFT_PLAIN))}": {}}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """A Qwen3.5 with every part. One matrix is quantized in its own way, which only the config tells."""
    text = small.QWEN3_5 | {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_attention_heads": 2}
    folder = tmp_path_factory.mktemp("clean")
    small.plain(folder, "qwen3_5", text_config=text, tie_word_embeddings=False)

    def change(tensors):
        tensors.update(small.mtp_head(tensors))
        for module in [name.removesuffix(".weight") for name in tensors if name.endswith("up_proj.weight")]:
            if module != LEFT_PLAIN:
                settings = GPTQ | (OWN_SETTINGS if module == SPECIAL else {})
                tensors |= gptq_writer.write(module, tensors.pop(f"{module}.weight").float(), settings)[0]

    small.edit_tensors(folder, change)
    small.edit_config(
        folder, lambda config: config.update(quantization_config=GPTQ | {"dynamic": dynamic(str)})
    )
    return folder


def logprobs(folder):
    """Of a prompt with an image. Loading fails if a tensor of the MTP head is not found."""
    model = load_model(folder, ReferenceOps(), drafts=1, has_vision=True)
    options = {"sampling": Sampling(logprobs=0), "max_tokens": 1, "score_prompt": True}
    [[output]] = Local(model).serve(pictures.request_of([1], pictures.noise(64, 64), [2, 3], **options))
    return [each.chosen for each in output.prompt_logprobs]


@pytest.fixture(scope="module")
def wanted(clean):
    return logprobs(clean)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_logprobs_are_those_of_the_clean_checkpoint(clean, wanted, tmp_path, layout):
    folder = renamed_copy(clean, tmp_path / "model", lambda name: moved(name, layout))
    assert logprobs(folder) == wanted
    shapes = read_shapes(folder, read_config(folder))  # the memory plan decides whether these are loaded
    assert shapes.has("mtp.fc") and shapes.has("model.visual.pos_embed")


@pytest.mark.parametrize("tensors_too", [False, True])
@pytest.mark.parametrize("layout", ["three times", "vLLM's", "text only", "base_model.model."])
def test_the_quantization_config_may_have_other_prefixes(clean, wanted, tmp_path, layout, tensors_too):
    def spell(name):
        return moved(name, layout)

    folder = renamed_copy(clean, tmp_path / "model", spell if tensors_too else str)
    small.edit_config(folder, lambda config: config["quantization_config"].update(dynamic=dynamic(spell)))
    assert logprobs(folder) == wanted


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"layers\.\d\.", r"\g<0>_orig_mod."),
        (r"layers\.\d\.", r"\g<0>_fsdp_wrapped_module._checkpoint_wrapped_module."),
        (r"_proj\.", r"\g<0>base_layer."),
        (r"language_model\.(?=embed_tokens)", ""),
    ],
)
def test_only_some_modules_may_be_wrapped(clean, wanted, tmp_path, pattern, replacement):
    folder = renamed_copy(clean, tmp_path / "model", lambda name: re.sub(pattern, replacement, name))
    assert logprobs(folder) == wanted


@pytest.mark.parametrize(("kind", "prefix"), [("granitemoe", ""), ("qwen3_moe", "language_model.model.")])
def test_a_text_family_with_experts_loads_alike(tmp_path, kind, prefix):
    def score(folder):
        request = Request(prompt=random_prompt(8), max_tokens=1, sampling=Sampling(logprobs=0, seed=1))
        [[output]] = Local(load_model(folder, ReferenceOps())).serve(request)
        return output.logprobs.chosen

    clean = small.plain(tmp_path / "clean", kind).folder
    folder = renamed_copy(clean, tmp_path / "model", lambda name: re.sub(r"^model\.", prefix, name))
    assert score(folder) == score(clean)


def leaving_out(module):
    """A config of each tool that quantizes all but this module."""
    groups = {"a": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}}
    compressed = {"quant_method": "compressed-tensors", "config_groups": groups}
    blocks = module.partition("layers")[0] + "layers"
    yield compressed | {"ignore": [module]}
    yield compressed | {"ignore": [f"re:{re.escape(module)}$"]}
    yield compressed | {"config_groups": groups | {"b": {"targets": [module]}}}
    yield {"quant_method": "fp8", "modules_to_not_convert": [module]}
    yield {"quant_method": "fp8", "ignored_layers": [module]}
    yield {"quant_method": "modelopt", "quant_algo": "FP8", "exclude_modules": [f"{module}*"]}
    yield {
        "quant_method": "auto-round",
        "block_name_to_quantize": blocks,
        "extra_config": {module: {"bits": 16}},
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_plan_without_weights_heeds_lists_of_any_prefix(tmp_path, layout):
    for quantization in leaving_out(moved(LEFT_PLAIN, layout)):
        written = {"model_type": "qwen3_5_text", "head_dim": 64, "num_key_value_heads": 1}
        shapes = Shapes(
            read_config(reading.write_config(tmp_path, **written, quantization_config=quantization))
        )
        decoder = DECODER if shapes.has(f"{DECODER}embed_tokens") else "model."
        first, second = (shapes.scheme(f"{decoder}layers.{index}.mlp.up_proj").kind for index in (0, 1))
        assert first != "plain" and second == "plain", quantization


def test_a_pattern_that_fits_any_prefix_is_left_alone():
    names = ["re:.*layers\\.0.*", "*visual*", "re:.*mlp.gate$", "lm_head", "mtp*", "linear_attn", "model.*"]
    assert with_usual_names({"ignore": names}, MULTIMODAL_DECODER) == {"ignore": names}


@pytest.fixture
def tensors():
    return reading.llama_tensors() | {"lm_head.weight": torch.randn(64, reading.HIDDEN)}


@pytest.mark.parametrize("twin", ["norm.weight", f"module.{NORM}", "model.language_model.norm.weight"])
@pytest.mark.parametrize("apart", [False, True])
def test_two_names_for_a_tensor_must_agree(tmp_path, tensors, twin, apart):
    def load(value):
        reading.write_checkpoint(tmp_path, tensors if apart else tensors | {twin: value})
        if apart:
            (tmp_path / "model.safetensors").replace(tmp_path / "a.safetensors")
            save_file({twin: value}, tmp_path / "b.safetensors")
        reading.load_model(reading.loader(tmp_path))

    load(tensors[NORM].clone())
    with pytest.raises(CandelabraError, match="two names for one tensor, but their values differ") as error:
        load(tensors[NORM] + 1)
    assert {twin, NORM} <= set(str(error.value).split())


@pytest.mark.parametrize(
    ("spare", "cause"),
    [
        ("module.model.layers.7.mlp.up_proj.weight", r"tensor module\.model\.layers\.7\..* has no place for"),
        ("module.model.layers.0.mlp.up_proj.lora_A.default.weight", "adapter .module.*merge_and_unload"),
    ],
)
def test_a_spare_tensor_is_named_as_it_was_saved(tmp_path, tensors, spare, cause):
    reading.write_checkpoint(tmp_path, tensors | {spare: torch.ones(2, 2)})
    with pytest.raises(CandelabraError, match=cause):
        reading.load_model(reading.loader(tmp_path))


def test_a_conversion_for_mlx_is_not_taken_for_a_renamed_checkpoint(clean, tmp_path):
    """It has vLLM's prefixes, and other values: its convolutions are transposed, and its norms shifted."""
    folder = renamed_copy(clean, tmp_path / "model", lambda name: moved(name, "vLLM's"))
    small.edit_tensors(folder, lambda all: all.update({n: t.mT for n, t in all.items() if "conv1d" in n}))
    with pytest.raises(CandelabraError, match=r"conv1d\.weight has the shape"):
        logprobs(folder)
