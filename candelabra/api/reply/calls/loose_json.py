"""Read JSON as models write it: with Python's quotes and words, bare keys, stray commas, forgotten escapes.

Only slips that leave no doubt are mended. Libraries that repair JSON also complete a text that was cut off,
which would make half a call look whole, and they cannot follow a stream.
"""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from candelabra.api.reply.parsing.reader import Emit, Parsing, Reader

QUOTES = ('"', "'")
WORD = re.compile(r"[\w.+-]*")
HEX = re.compile("[0-9a-fA-F]*")
IN_STRING = {'"': re.compile(r'[^"\\\x00-\x1f]*'), "'": re.compile(r"""[^'"\\\x00-\x1f]*""")}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


# A number keeps its spelling, so that 1.10 can still become the string that was meant.
DECODER = msgspec.json.Decoder(float_hook=msgspec.Raw)


def decode(text: str) -> Any:
    """The value of exact JSON. Raises ValueError."""
    try:
        return DECODER.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(text) from error


def decode_loosely(text: str) -> Any:
    """The value of a text that is one value and no more. Raises ValueError."""
    with suppress(ValueError):
        return decode(text)
    reader, parts = Reader(), list[str]()
    reader.add(text.strip())
    reader.ended = True
    next(copy_value(reader, parts.append), None)  # it never waits, as all the text is there
    return decode("".join(parts) + reader.hand_back())


def encode(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def read_value(reader: Reader) -> Parsing[str | None]:
    """The JSON of the value that comes next. None if it does not end."""
    parts: list[str] = []
    return "".join(parts) if (yield from copy_value(reader, parts.append)) else None


def copy_value(reader: Reader, emit: Emit) -> Parsing[bool]:
    """Pass on one value, and say whether it ended. Only strings and brackets are followed."""
    depth = 0
    while mark := (yield from reader.peek()):
        if mark in QUOTES:
            if not (yield from copy_string(reader, emit)):
                return False
        elif mark in "{[" or (depth and mark in "]}:"):
            depth += (mark in "{[") - (mark in "]}")
            emit(reader.take(1))
        elif depth and mark == ",":
            comma = reader.take(1) + (yield from reader.take_space())
            emit("" if (yield from reader.looking_at("]", "}")) else comma)
        elif word := (yield from reader.take_run(WORD)):
            is_key = depth and (yield from reader.looking_at(":"))
            emit(f'"{word}"' if is_key else PYTHON_WORDS.get(word, word))
        else:
            return False
        if not depth:
            return True
        emit((yield from reader.take_space()))
    return False


def copy_string(reader: Reader, emit: Emit) -> Parsing[bool]:
    """Pass on the string whose quote comes next, in double quotes and with the escapes that it lacks."""
    quote = reader.take(1)
    emit('"')
    while True:
        yield from reader.copy_run(IN_STRING[quote], emit)
        mark = reader.take(1)
        if not mark:
            return False
        if mark == quote:
            emit('"')
            return True
        emit((yield from read_escape(reader, quote)) if mark == "\\" else json.dumps(mark)[1:-1])


def read_escape(reader: Reader, quote: str) -> Parsing[str]:
    r"""What follows a backslash. One that escapes nothing stands for itself, as in \d or C:\users."""
    if quote == "'" and (yield from reader.accept(quote)):
        return quote
    if (yield from reader.accept("u")):
        digits = yield from reader.take_run(HEX)
        return ("\\u" if len(digits) >= 4 else "\\\\u") + digits
    return "\\" + ((yield from reader.accept(*'"\\/bfnrt')) or "\\")
