"""What goes into the resolver, and what comes out. Everything else reads the latter."""

import hashlib
import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from candelabra.files import read_bytes

Json = dict[str, Any]
SmallFiles = dict[str, bytes]  # by their path in the folder

TOKENIZER = "tokenizer.json"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json"
# Each with the `quant_method` of the tool that writes it.
QUANTIZATION_FILES = {
    "quantization_config.json": "auto-round",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
USUAL_FILES = (
    *("config.json", "generation_config.json", *QUANTIZATION_FILES, *PROCESSOR_FILES),
    *(TOKENIZER, "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", NAMED_TEMPLATES),
)
ADDED_TOKENS = "added_tokens.json"
# Where there is no tokenizer.json, transformers builds the tokenizer from these.
VOCABULARY_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "tekken.json")


class Template(Struct, frozen=True):
    source: str
    file: str  # that it came from


class Resolved(Struct, frozen=True, kw_only=True):
    """A checkpoint as transformers understands it, with every default filled in."""

    model_type: str
    text_config: Json  # only the entries that this architecture reads
    vision_config: Json | None
    image_token: int | None
    image_processor: Json | None
    quantization: Json
    generation: Json  # only the entries that the checkpoint sets
    stop_tokens: list[int]
    tokenizer: str | None  # in the form of a tokenizer.json; None if the folder has no tokenizer
    special_tokens: dict[str, str]  # `bos_token` and its like, which templates use by name
    templates: dict[str, Template]  # by name: `default`, `tool_use` and so on


def read_small_files(folder: Path) -> SmallFiles:
    names = (*USUAL_FILES, ADDED_TOKENS, *(() if (folder / TOKENIZER).exists() else VOCABULARY_FILES))
    # A link that leads nowhere must fail to be read, and not pass for a file that the checkpoint lacks.
    paths = {folder / name for name in names if os.path.lexists(folder / name)}
    paths |= {folder / "config.json", *folder.glob(NAMED_TEMPLATES)}
    return {
        path.relative_to(folder).as_posix(): read_bytes(path)
        for path in sorted(paths)
        if not path.name.startswith(".")  # macOS leaves a `._` file beside each file on a foreign disk
    }


def digest_of(files: SmallFiles) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(files)).hexdigest()
