"""What the names of GGUF files say. A name may have folders in front, with `/`, as in a repository's listing.

Names are only a custom. What a file really is, its header says.
"""

import re
from collections.abc import Iterable
from enum import StrEnum
from pathlib import PurePosixPath

SPLIT = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?"
    r"(?:[IT]?Q\d(?:_(?:\d|K|KS|KT|NL|X{0,2}[SML]|P))*|(?:BF|FP?)(?:16|32)|(?:MX|NV)FP4(?:_MOE)?|FP?8(?:_E4M3)?)"
    r"(?![A-Z0-9])",
    re.IGNORECASE,
)
# The vision tower runs in 16 bits, and was trained in the first of these.
MMPROJ_QUANTS = "BF16", "F16", "FP16", "F32", "FP32"
# These tell nothing of which model a file belongs to.
GENERAL_WORDS = re.compile(r"\b(mmproj|mtp|model|ggml|gguf|i1)\b")


class Role(StrEnum):
    MODEL = "model"
    MMPROJ = "mmproj"  # the vision tower
    MTP = "mtp"  # the MTP block alone
    IMATRIX = "imatrix"  # statistics for a quantizer
    DRAFT = "draft"  # a draft model of another kind, which is of no use here


def is_gguf(name: str) -> bool:
    # macOS leaves a `._` file beside each file that it copies to a foreign disk.
    return name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith("._")


def role_of(name: str) -> Role:
    """Models have `MTP` and `imatrix` in their names too, to say what they hold or how they were made."""
    own = PurePosixPath(name).name.lower()
    if "mmproj" in own:
        return Role.MMPROJ
    if own.startswith(("mtp-", "mtp_", "mtp.")):
        return Role.MTP
    if own.startswith(("dflash-", "dspark-", "eagle3-")):
        return Role.DRAFT
    return Role.IMATRIX if "imatrix" in own and not QUANT.search(own) else Role.MODEL


def quant_of(name: str) -> str | None:
    """Such as `Q4_K_M` or `UD-IQ2_XXS`, in capitals: from the file's own name, or else from its folder's."""
    for part in reversed(PurePosixPath(name).parts):
        if found := QUANT.findall(part):
            return str(found[-1]).upper()
    return None


def splits_of(name: str) -> list[str]:
    """The names of all files that a split model has, in their order. A whole file gives only its own."""
    split = SPLIT.fullmatch(name)
    if not split or not 1 <= int(split["number"]) <= int(split["count"]):
        return [name]
    numbers = range(1, int(split["count"]) + 1)
    return [f"{split['stem']}-{number:05}-of-{split['count']}{split['suffix']}" for number in numbers]


def models_among(names: Iterable[str]) -> list[str]:
    """Each model once, by the name of its first file, even if that one is not among them."""
    return sorted({splits_of(name)[0] for name in names if is_gguf(name) and role_of(name) is Role.MODEL})


def title_of(name: str) -> str:
    """What the name says of the model, as bare letters and digits. It is empty for `mmproj-F16.gguf`."""
    own = PurePosixPath(name).name
    return bare(QUANT.sub("", split["stem"] if (split := SPLIT.fullmatch(own)) else own))


def bare(title: str) -> str:
    """One spelling for the ways in which files and headers write a model's name."""
    return GENERAL_WORDS.sub("", re.sub(r"[\W_]+", " ", title.lower())).replace(" ", "")


def sidecars_of(model: str, names: Iterable[str], role: Role) -> list[str]:
    """The mmproj or MTP files that may go with a model, the likeliest first.

    They lie in its folder or above it, or there in a subfolder such as Unsloth's `MTP`. One that is named
    after the model comes before one with no title, and that before one with another title.
    """
    folders, title, quant = list(PurePosixPath(model).parents), title_of(model), quant_of(model)

    def home(name: str) -> PurePosixPath:
        folder = PurePosixPath(name).parent
        return folder.parent if folder.name.lower() == role and folder not in folders else folder

    def rank(name: str) -> tuple[int, int, int, str]:
        own_title, own_quant = title_of(name), quant_of(name)
        if role is Role.MMPROJ:
            distance = (*MMPROJ_QUANTS, own_quant).index(own_quant)
        else:
            distance = -1 if own_quant == quant else abs(_bits(own_quant) - _bits(quant))
        kinship = (title, "", own_title).index(own_title)
        return kinship, folders.index(home(name)), distance, name

    found = {splits_of(name)[0] for name in names if is_gguf(name) and role_of(name) is role}
    return sorted((name for name in found if home(name) in folders), key=rank)


def _bits(quant: str | None) -> int:
    number = re.search(r"\d+", quant or "")
    return int(number[0]) if number else 16
