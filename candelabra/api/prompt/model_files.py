"""What the HTTP layer needs of a checkpoint."""

from pathlib import Path

import msgspec
from msgspec import Struct

from candelabra.api.http.transport import Json
from candelabra.api.prompt.files import Files
from candelabra.api.prompt.template import ChatTemplate
from candelabra.api.prompt.template_adapter import TemplateAdapter
from candelabra.api.prompt.tokenizer import Tokenizer
from candelabra.api.prompt.vision import ProcessorConfig, Vision
from candelabra.api.reply.format import ReplyFormat, choose_format
from candelabra.api.reply.generation_config import ReplyDefaults, read_defaults
from candelabra.errors import CandelabraError
from candelabra.pretrained.resolved import Resolved
from candelabra.pretrained.sources import open_source
from candelabra.settings import Settings


class ModelFiles(Struct, frozen=True, kw_only=True):
    """A checkpoint's small files, read once at the start: all that turns requests into tokens and back."""

    tokenizer: Tokenizer
    reply_format: ReplyFormat
    special_tokens: dict[str, str]
    template: ChatTemplate | None
    adapter: TemplateAdapter | None  # for that template
    variables: Json  # the template's defaults
    defaults: ReplyDefaults
    vision: Vision
    files: Files


def read_model_files(folder: Path, settings: Settings, digest: str | None = None) -> ModelFiles:
    resolved = open_source(folder).resolve(digest)
    if resolved.tokenizer is None:
        raise CandelabraError(
            f"{folder} holds no tokenizer: it needs tokenizer.json, or vocab.json with merges.txt, "
            "or tokenizer.model, or tekken.json"
        )
    try:
        processor = msgspec.convert(resolved.image_processor or {}, ProcessorConfig)
    except msgspec.ValidationError as error:
        raise CandelabraError(f"{folder / 'preprocessor_config.json'} holds a bad value: {error}") from None
    template = choose_template(folder, resolved, settings)
    reply_format = choose_format(template.tool_source if template else "", settings.tool_format)
    return ModelFiles(
        tokenizer=Tokenizer(resolved.tokenizer, never_special=reply_format.reasoning),
        reply_format=reply_format,
        special_tokens=resolved.special_tokens,
        template=template,
        adapter=TemplateAdapter(template, reply_format) if template else None,
        variables=settings.chat_template_kwargs,
        defaults=read_defaults(resolved.generation, resolved.stop_tokens, settings.generation_config),
        vision=Vision(processor, resolved.image_token, settings),
        files=Files(),
    )


def choose_template(folder: Path, resolved: Resolved, settings: Settings) -> ChatTemplate | None:
    if settings.chat_template is not None:
        if not settings.chat_template.strip():
            raise CandelabraError("the file of --chat-template is empty")
        return ChatTemplate(settings.chat_template, "--chat-template", resolved.special_tokens)
    default, for_tools = resolved.templates.get("default"), resolved.templates.get("tool_use")
    if default is None:
        return None
    origin = " or ".join(dict.fromkeys(str(folder / each.file) for each in (default, for_tools) if each))
    return ChatTemplate(
        default.source, origin, resolved.special_tokens, for_tools.source if for_tools else None
    )
