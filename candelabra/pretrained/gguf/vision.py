"""A config's `vision_config` and the image processor's file, from an mmproj's keys."""

from candelabra.errors import CandelabraError
from candelabra.pretrained.gguf.config import architecture_of
from candelabra.pretrained.gguf.keys import Keys, as_written, shown
from candelabra.pretrained.resolved import Json

PROJECTOR = "qwen3vl_merger"
FRAMES = 2  # in a patch; the converter takes no other number
# The converter drops an image's least and greatest area. These are in every Qwen3.5 upload.
LEAST_PIXELS, MOST_PIXELS = 256 * 256, 4096 * 4096


def check_mmproj(mmproj: Keys, model: Keys) -> None:
    """Refuse it unless it has a tower that we run, and whose output the model can take."""
    if (name := mmproj.get("general.architecture", str)) != "clip":
        raise CandelabraError(f"{mmproj.path} is not an mmproj: its architecture is {shown(name)}")
    architecture, decoder = architecture_of(model)
    if not architecture.has_vision:
        raise CandelabraError(
            f"{mmproj.path} cannot go with {model.path.name}: images are not supported for "
            f"`{architecture.model_type}`"
        )
    keys = mmproj.under("clip.vision")
    projector = keys.find("projector_type", str) or mmproj.get("clip.projector_type", str)
    width, hidden = keys.find("projection_dim", int), decoder.size("embedding_length")
    difference = None
    if projector != PROJECTOR:
        difference = f"its projector is {shown(projector)}, not {PROJECTOR!r}"
    elif width != hidden:
        difference = f"its output is {width} wide, not {hidden}"
    elif any(keys.get("is_deepstack_layers", list[bool], [])):
        difference = "it has Qwen3-VL's DeepStack layers"
    if difference:
        raise CandelabraError(
            f"{mmproj.path} is the mmproj of another model than {model.path.name}: {difference}"
        )


def vision_config(mmproj: Keys) -> Json:
    mmproj.only("clip.use_gelu", True)
    mmproj.only("clip.use_silu", False)
    keys = mmproj.under("clip.vision")
    patch = keys.size("patch_size")
    return {
        "depth": keys.size("block_count"),
        "hidden_size": keys.size("embedding_length"),
        "intermediate_size": keys.size("feed_forward_length"),
        "num_heads": keys.size("attention.head_count"),
        "out_hidden_size": keys.size("projection_dim"),
        "patch_size": patch,
        "temporal_patch_size": FRAMES,
        "spatial_merge_size": keys.size("spatial_merge_size", 2),
        "num_position_embeddings": (keys.size("image_size") // patch) ** 2,
        "hidden_act": "gelu_pytorch_tanh",
    }


def image_processor(mmproj: Keys) -> Json:
    keys = mmproj.under("clip.vision")
    return {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {
            "shortest_edge": keys.size("image_min_pixels", LEAST_PIXELS),
            "longest_edge": keys.size("image_max_pixels", MOST_PIXELS),
        },
        "patch_size": keys.size("patch_size"),
        "temporal_patch_size": FRAMES,
        "merge_size": keys.size("spatial_merge_size", 2),
        "image_mean": list(map(as_written, keys.get("image_mean", list[float]))),
        "image_std": list(map(as_written, keys.get("image_std", list[float]))),
    }
