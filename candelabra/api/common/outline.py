"""Show a part, block or item of a type that has no reader of its own, as lines of `field: value`.

Those are the records of a vendor's own tools, and whatever is newer than this server.
"""

import logging
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from candelabra.api.common.table import names
from candelabra.api.http.transport import Json
from candelabra.api.prompt.conversation import file_text, image_text, note, unsupported, untrusted
from candelabra.api.workers.pausable import yield_point

log = logging.getLogger(__name__)

# These tell a model nothing.
BOOKKEEPING = names("""annotations cache_control call_id caller citations execution fingerprint id
input_schema internal_chat_message_metadata_passthrough prompt_cache_breakpoint signature tool_use_id""")
MEDIA = re.compile("audio|video|image|embeds|document")
ENCODED = re.compile(r"(data:[^,]*;base64,)?(?=.*[A-Z])(?=.*\d)[\w+/=-]{100,}", re.ASCII)
ENCODED_NOTE = note("encoded data")
REPEATED_NAME = 32  # characters of a list's name before each further value, or a small body could fill memory


def is_encoded(text: str) -> bool:
    """Whether it looks like base64 or ciphertext, which would only fill the context."""
    return ENCODED.fullmatch(text[:1000]) is not None


def other_content(fields: Json) -> str:
    """For a part of a message or of a result. vLLM's parts may have no type, and are known by their field."""
    kind = fields.get("type") or next((name for name in fields if name.endswith(("_url", "_embeds"))), "")
    if MEDIA.search(str(kind)) and "text" not in fields:
        return unsupported(f"content of type `{kind!s:.100}` is not supported: send text, images or files")
    return labelled(fields)


def labelled(fields: Json) -> str:
    """The fields, under a line that names their type."""
    if not isinstance(kind := fields.get("type"), str):
        return untrusted(outline(fields))
    log_type(kind[:100])
    rest = {name: value for name, value in fields.items() if name != "type"}
    return untrusted(f"[Content of type `{kind[:100]}`]\n{outline(rest)}".rstrip())


def outline(value: Any) -> str:
    return "\n".join(_lines(value, ""))


def _lines(value: Any, name: str) -> Iterator[str]:
    yield_point()
    match value:
        case None | "":
            pass
        case {"type": "base64", "media_type": str(media_type), "data": str(data)}:  # Anthropic's form
            yield file_text(f"data:{media_type};base64,{data}")
        case dict():
            for key, inner in value.items():
                if key not in BOOKKEEPING:
                    yield from _lines(inner, key)
        case list():
            for index, inner in enumerate(value):
                yield from _lines(inner, name[:REPEATED_NAME] if index else name)
        case str() if value.startswith("data:image/"):
            yield image_text(value)
        case _:
            if name.startswith("encrypted_") or (isinstance(value, str) and is_encoded(value)):
                value = ENCODED_NOTE
            yield f"{name}: {value}" if name else str(value)


@lru_cache(64)  # an agent repeats its history with every request
def log_type(kind: str) -> None:
    log.warning("showing content of the type %r to the model as its bare fields", kind)
