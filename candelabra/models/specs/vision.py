"""A config's vision tower, and how pixels are prepared for it."""

from dataclasses import dataclass
from math import isclose, isqrt

from candelabra.models.specs.entries import Entries
from candelabra.models.specs.rope import FLOAT32_LIMIT, RopeSpec

# What we do to pixels. A processor that asks for anything else is refused.
PIXEL_STEPS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "do_resize": True,
    "resample": 3,  # bicubic
    "do_rescale": True,
    "do_normalize": True,
}


@dataclass(frozen=True)
class VisionSpec:
    """A vision transformer over square patches, which it merges into the decoder's tokens."""

    depth: int
    width: int
    heads: int
    mlp_width: int
    patch: int  # pixels along a patch's side
    frames: int  # of video, in a patch
    merge: int  # patches along a token's side
    position_grid: int  # the learned position embeddings form a square with this side
    theta: float
    mean: tuple[float, float, float]  # of red, green and blue
    deviation: tuple[float, float, float]

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch * self.merge


def read_vision(entries: Entries, processor: Entries) -> VisionSpec:
    """A folder without a processor's file gets the values that every Qwen3.5 upload has."""
    width, heads = entries.size("hidden_size"), entries.size("num_heads")
    patch, merge = entries.size("patch_size"), entries.size("spatial_merge_size")
    activation, rope = entries.get("hidden_act", str), entries.nested("rope_parameters")
    entries.require(width % (4 * heads) == 0, f"a vision tower {width} wide cannot have {heads} heads")
    entries.require(merge == 2, f"`spatial_merge_size` is {merge}, and only 2 is supported")
    entries.require(
        activation == "gelu_pytorch_tanh", f"the vision activation `{activation}` is not supported"
    )
    entries.require(rope.get("rope_type", str) == "axial", "the vision tower's `rope_type` must be `axial`")
    _check_processor(processor, patch * merge)
    return VisionSpec(
        depth=entries.size("depth"),
        width=width,
        heads=heads,
        mlp_width=entries.size("intermediate_size"),
        patch=patch,
        frames=entries.size("temporal_patch_size"),
        merge=merge,
        position_grid=isqrt(entries.size("num_position_embeddings")),
        theta=rope.positive("rope_theta", limit=FLOAT32_LIMIT),
        mean=processor.get("image_mean", tuple[float, float, float], (0.5, 0.5, 0.5)),
        deviation=processor.get("image_std", tuple[float, float, float], (0.5, 0.5, 0.5)),
    )


def check_mrope_section(text: Entries, rope: RopeSpec) -> None:
    """In an image, the kernels rotate frequency i by the time, the row or the column, as i % 3 says.

    `mrope_section` means the same, unless it gives the row or the column fewer frequencies than that.
    """
    sections = text.nested("rope_parameters").get("mrope_section", tuple[int, int, int], (11, 11, 10))
    for axis in 1, 2:
        needed = len(range(axis, rope.dims // 2, 3))
        text.require(sections[axis] >= needed, f"entry {axis} of `mrope_section` must be at least {needed}")


def _check_processor(processor: Entries, token_side: int) -> None:
    for name, served in PIXEL_STEPS.items():
        asked = processor.values.get(name, served)
        processor.require(asked == served, f"`{name}` is {asked!r}, and only {served!r} is supported")
    factor = processor.get("rescale_factor", float, 1 / 255)
    processor.require(isclose(255 * factor, 1, rel_tol=1e-4), "`rescale_factor` must be 1/255")
    side = processor.size("patch_size", 16) * processor.size("merge_size", 2)
    processor.require(
        side == token_side,
        f"by `patch_size` and `merge_size` a token is {side} pixels wide, and {token_side} in config.json",
    )
