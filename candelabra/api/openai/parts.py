"""The parts of a message's content, which chat and Responses share."""

from msgspec import Struct

from candelabra.api.common.outline import is_encoded, other_content
from candelabra.api.common.table import names
from candelabra.api.http.transport import Json
from candelabra.api.prompt.conversation import (
    as_url,
    file_text,
    image_text,
    note,
    paragraphs,
    refusal,
    tool_change,
)

# The capitalised types are candle-vllm's.
TEXTS = names("text input_text output_text reasoning_text summary_text refusal Text")
IMAGES = names("image_url input_image image_base64 computer_screenshot ImageUrl ImageBase64")
FILES = names("file input_file")
THOUGHTS = names("thinking reasoning")
PART_TYPES = TEXTS | IMAGES | FILES | THOUGHTS | {"encrypted_content", "tool_reference"}


def reads_part(fields: Json) -> bool:
    """vLLM lets an image leave its type out, and a shell's output has none."""
    if kind := fields.get("type"):
        return kind in PART_TYPES
    return fields.keys() == {"text"} or "image_url" in fields or "outcome" in fields


class ImageUrl(Struct):
    url: str | None = None


class File(Struct, omit_defaults=True):
    filename: str | None = None
    file_data: str | None = None


class ContentPart(Struct, omit_defaults=True):
    """The fields of every type of part that is read."""

    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    thinking: "Content" = None  # vLLM's is a string, and Mistral's a list
    encrypted_content: str | None = None
    name: str | None = None
    image_url: str | ImageUrl | None = None
    image_base64: str | None = None
    file: File | None = None  # chat's. Responses has its fields in the part itself.
    filename: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    as_sent: Json | None = None  # a part of any other type

    def as_text(self) -> str:
        if self.as_sent is not None:
            return other_content(self.as_sent)
        if self.type in IMAGES or (not self.type and self.text is None):
            url = self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url
            return image_text(as_url(self.image_base64) if self.image_base64 else url)
        if self.type in FILES:
            return self._file_text()
        if self.type == "tool_reference":
            return tool_change(self.name or "", is_available=True)
        if self.encrypted_content is not None:  # for a provider other than OpenAI, Codex puts plain text here
            return note("an encrypted text") if is_encoded(self.encrypted_content) else self.encrypted_content
        if self.text is None and self.type in TEXTS and self.type != "refusal":
            return refusal("a text part needs its `text`")
        return self.words()

    def words(self) -> str:
        """Its plain text alone."""
        return self.text or self.refusal or words_of(self.thinking)

    def _file_text(self) -> str:
        file, url = self.file or File(self.filename, self.file_data), self.file_url or ""
        if url.startswith("data:"):
            return file_text(url, file.filename)
        return file_text(file.file_data, file.filename or url)


Content = str | list[str | ContentPart] | ContentPart | None


def as_parts(content: Content) -> list[ContentPart]:
    given = content if isinstance(content, list) else [] if content is None else [content]
    return [ContentPart("text", part) if isinstance(part, str) else part for part in given]


def texts_of(content: Content) -> list[str]:
    return [part.as_text() for part in as_parts(content)]


def joined(content: Content) -> str:
    return paragraphs(*texts_of(content))


def words_of(content: Content) -> str:
    """For a place that can hold only text."""
    return paragraphs(*(part.words() for part in as_parts(content)))
