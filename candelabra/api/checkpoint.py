"""What the HTTP layer reads from a model's folder."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from candelabra.api.history import Fitter
from candelabra.api.sampling import SamplingOptions
from candelabra.api.template import ChatTemplate
from candelabra.api.tokenizer import Tokenizer
from candelabra.api.transport import Json
from candelabra.api.vision import ProcessorConfig, Vision
from candelabra.comm.messages import Sampling
from candelabra.errors import CandelabraError
from candelabra.files import read_image_settings, read_json, read_text
from candelabra.settings import Settings

T = TypeVar("T")


class Checkpoint(Struct, frozen=True, kw_only=True):
    tokenizer: Tokenizer
    special_tokens: dict[str, str]
    template: ChatTemplate | None
    fitter: Fitter | None  # for that template
    variables: Json  # its defaults
    defaults: Sampling
    stop_tokens: frozenset[int]
    max_tokens: int | None  # of any reply
    vision: Vision


class TextConfig(Struct):
    eos_token_id: int | list[int] | None = None


class Config(TextConfig):
    text_config: TextConfig | None = None
    image_token_id: int | None = None


class GenerationConfig(SamplingOptions):
    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None

    def over(self, defaults: Sampling) -> Sampling:
        sampling = super().over(defaults)
        return replace(sampling, temperature=0.0) if self.do_sample is False else sampling


class Overrides(GenerationConfig, forbid_unknown_fields=True):
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None


class NamedTemplate(Struct):
    name: str
    template: str


class TemplateHolder(Struct):
    chat_template: str | list[NamedTemplate] | None = None


def read_checkpoint(folder: Path, settings: Settings) -> Checkpoint:
    overrides = convert(settings.generation_config, Overrides, "--override-generation-config")
    tokenizer = Tokenizer(folder / "tokenizer.json")
    config = read_as(Config, folder / "config.json", required=True)
    generation = read_as(GenerationConfig, folder / "generation_config.json")
    special_tokens = read_special_tokens(folder)

    # Each of these files is known to leave out a token that ends a turn.
    stop_tokens: set[int] = set()
    for ids in (
        overrides.eos_token_id,
        generation.eos_token_id,
        config.eos_token_id,
        config.text_config.eos_token_id if config.text_config else None,
        tokenizer.find(special_tokens.get("eos_token", "")),
    ):
        stop_tokens.update([ids] if isinstance(ids, int) else ids or [])

    if overrides.do_sample:
        generation.do_sample = True
    if settings.chat_template is None:
        template = read_template(folder, special_tokens)
    elif settings.chat_template.strip():
        template = ChatTemplate(settings.chat_template, "--chat-template", special_tokens)
    else:
        raise CandelabraError("the file of --chat-template is empty")
    processor, path = read_image_settings(folder) if config.image_token_id is not None else ({}, folder)
    return Checkpoint(
        tokenizer=tokenizer,
        special_tokens=special_tokens,
        template=template,
        fitter=Fitter(template, settings.tool_format) if template else None,
        variables=settings.chat_template_kwargs,
        defaults=overrides.over(generation.over(Sampling())),
        stop_tokens=frozenset(stop_tokens),
        max_tokens=overrides.max_new_tokens,
        vision=Vision(convert(processor, ProcessorConfig, str(path)), config.image_token_id, settings),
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
    """A blank template, as a failed copy leaves, counts as none."""
    if (path := folder / "chat_template.jinja").exists() and (source := read_text(path)).strip():
        return ChatTemplate(source, str(path), special_tokens)
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        held = read_as(TemplateHolder, path).chat_template
        templates = held if isinstance(held, list) else [NamedTemplate("default", held or "")]
        sources = {named.name: named.template for named in templates if named.template.strip()}
        if "default" in sources:
            return ChatTemplate(sources["default"], str(path), special_tokens, sources.get("tool_use"))
    return None


def read_as(shape: type[T], path: Path, required: bool = False) -> T:
    return convert(read_json(path) if required or path.exists() else {}, shape, str(path))


def convert(fields: Json, shape: type[T], origin: str) -> T:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise CandelabraError(f"{origin} holds a bad value: {error}") from None
