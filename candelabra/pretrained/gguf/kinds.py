"""Tell a model that we can run from the other things that are saved as GGUF."""

from collections.abc import Collection

from candelabra.errors import CandelabraError
from candelabra.pretrained.gguf.keys import Keys

HADAMARD = "prism.hadamard."


def check_is_model(header: Keys, tensors: Collection[str]) -> None:
    if fault := _fault(header, tensors):
        raise CandelabraError(f"{header.path} {fault}")


def has_mtp_block(tensors: Collection[str]) -> bool:
    return any(".nextn." in name for name in tensors)


def _fault(header: Keys, tensors: Collection[str]) -> str | None:
    kind = header.find("general.type", str)
    if kind == "imatrix":
        return "is an importance matrix, which only a quantizer reads: give the model's own file"
    if kind == "adapter" or "adapter.type" in header.values:
        return "is a LoRA adapter, not a model: merge it into its base model with llama-export-lora"
    if kind == "mmproj" or header.find("general.architecture", str) == "clip":
        return "is an mmproj, a model's vision tower: give the model's own file, and this one with --mmproj"
    if has_mtp_block(tensors) and not any(name.startswith("blk.0.") for name in tensors):
        return "holds only a model's MTP block: give the model's own file, and keep this one beside it"
    if rotation := next((key for key in header.values if key.startswith(HADAMARD)), None):
        return f"has `{rotation}`: its weights are rotated, which is not supported. Use another upload"
    # Nothing says in which order Ollama's converter leaves the heads.
    if own := next(
        (name for name in tensors if name.startswith(("v.", "mtp.")) or name.endswith(".ssm_dt")), None
    ):
        return f"has the tensor {own}, as Ollama's own files do: use one that llama.cpp's converter wrote"
    return None
