"""What the HTTP layer reads from a model's folder."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from candelabra.api.sampling import SamplingOptions
from candelabra.api.template import ChatTemplate
from candelabra.api.tokenizer import Tokenizer
from candelabra.comm.messages import Sampling
from candelabra.errors import CandelabraError
from candelabra.files import read_json, read_text

T = TypeVar("T")


class Checkpoint(Struct, frozen=True):
    tokenizer: Tokenizer
    template: ChatTemplate | None
    defaults: Sampling
    stop_tokens: frozenset[int]
    special_tokens: dict[str, str]


class TextConfig(Struct):
    eos_token_id: int | list[int] | None = None


class Config(TextConfig):
    text_config: TextConfig | None = None


class GenerationConfig(SamplingOptions):
    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None


class NamedTemplate(Struct):
    name: str
    template: str


class TemplateHolder(Struct):
    chat_template: str | list[NamedTemplate] | None = None


def read_checkpoint(folder: Path) -> Checkpoint:
    tokenizer = Tokenizer(folder / "tokenizer.json")
    config = read_as(Config, folder / "config.json", required=True)
    generation = read_as(GenerationConfig, folder / "generation_config.json")
    special_tokens = read_special_tokens(folder)

    # Each of these files is known to leave out a token that ends a turn.
    stop_tokens: set[int] = set()
    for ids in (
        generation.eos_token_id,
        config.eos_token_id,
        config.text_config.eos_token_id if config.text_config else None,
        tokenizer.find(special_tokens.get("eos_token", "")),
    ):
        stop_tokens.update([ids] if isinstance(ids, int) else ids or [])

    if generation.do_sample is False:
        generation.temperature = 0.0
    template = read_template(folder, special_tokens)
    return Checkpoint(
        tokenizer, template, generation.over(Sampling()), frozenset(stop_tokens), special_tokens
    )


def read_special_tokens(folder: Path) -> dict[str, str]:
    """`bos_token`, `eos_token` and their like, which templates use by name."""
    tokens = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, value in read_as(dict[str, Any], folder / file).items():
            spelling = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(spelling, str):
                tokens[name] = spelling
    return tokens


def read_template(folder: Path, special_tokens: dict[str, str]) -> ChatTemplate | None:
    if (path := folder / "chat_template.jinja").exists():
        return ChatTemplate(read_text(path), str(path), special_tokens)
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        source = read_as(TemplateHolder, path).chat_template
        if isinstance(source, list):
            source = next((named.template for named in source if named.name == "default"), None)
        if source:
            return ChatTemplate(source, str(path), special_tokens)
    return None


def read_as(shape: type[T], path: Path, required: bool = False) -> T:
    try:
        return msgspec.convert(read_json(path) if required or path.exists() else {}, shape)
    except msgspec.ValidationError as error:
        raise CandelabraError(f"{path} holds a bad value: {error}") from None
