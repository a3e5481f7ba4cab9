"""Find the mmproj and the MTP file that go with a GGUF model.

People keep many models in one folder, and a tower of the right width may still be another model's. It would
load and describe images wrongly, so a file must also have the model's name, in its header or as its own.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from candelabra.errors import CandelabraError
from candelabra.pretrained.gguf.config import architecture_of, layer_count
from candelabra.pretrained.gguf.files import Role, bare, quant_of, sidecars_of, title_of
from candelabra.pretrained.gguf.keys import Keys
from candelabra.pretrained.gguf.vision import check_mmproj
from candelabra.pretrained.sources.gguf_file import GgufFile, open_splits


class Search(NamedTuple):
    files: list[GgufFile]  # the splits of the one that was found
    notes: list[str]  # why there is none, if a file looked as if it were meant


def find_sidecar(model: Keys, role: Role) -> Search:
    notes = []
    for path in _candidates(model.path, role):
        try:
            files = open_splits(path)
            CHECKS[role](files[0].keys, model)
            if _is_named_after(files[0].keys, model):
                return Search(files, [])
            advice = ". If it is this model's, give it with --mmproj" if role is Role.MMPROJ else ""
            notes.append(f"{path} is not used, as it does not have this model's name{advice}")
        except CandelabraError as error:
            if title_of(path.name) in ("", title_of(model.path.name)):
                notes.append(f"an {role} file is not used: {error}")
    return Search([], notes[:1])


def _candidates(model: Path, role: Role) -> list[Path]:
    """Uploads keep the splits of each quant in a folder, and what all quants share above those."""
    is_in_subfolder = quant_of(model.parent.name) or model.parent.parent.parent.name == "snapshots"
    root = model.parent.parent if is_in_subfolder else model.parent
    names: list[str] = []
    for folder in {root, model.parent}:
        with suppress(OSError):
            for path in folder.iterdir():
                inside = path.glob("*") if path.name.lower() == role else [path]
                names += (each.relative_to(root).as_posix() for each in inside)
    return [root / name for name in sidecars_of(model.relative_to(root).as_posix(), names, role)]


def _is_named_after(sidecar: Keys, model: Keys) -> bool:
    title, name = title_of(sidecar.path.name), bare(sidecar.get("general.name", str, ""))
    # A folder of the hub's cache holds one upload. A fine-tune's often has the tower of its base model.
    is_one_upload = any(folder.parent.name == "snapshots" for folder in model.path.parents[:2])
    if title == title_of(model.path.name) != "" or is_one_upload:
        return True
    return name == bare(model.get("general.name", str, "")) != ""


def _check_mtp(mtp: Keys, model: Keys) -> None:
    def outline(header: Keys) -> tuple[str, int, int]:
        architecture, keys = architecture_of(header)
        return architecture.model_type, layer_count(keys), keys.size("embedding_length")

    if outline(mtp) != outline(model):
        raise CandelabraError(f"{mtp.path} has the MTP block of another model than {model.path.name}")


CHECKS: dict[Role, Callable[[Keys, Keys], None]] = {Role.MMPROJ: check_mmproj, Role.MTP: _check_mtp}
