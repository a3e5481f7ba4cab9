"""Text to tokens and back."""

import codecs
import re
from functools import cache
from pathlib import Path

import tokenizers

from candelabra.api.reasoning import CLOSE, OPEN
from candelabra.errors import CandelabraError
from candelabra.files import read_text

FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def byte_level_alphabet() -> dict[str, int]:
    """A byte-level vocabulary spells a visible byte as itself, and the others as U+0100 and up."""
    visible = {byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")}
    others = sorted(set(range(256)) - visible)
    return {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(others)}


ALPHABET = byte_level_alphabet()


class Tokenizer:
    def __init__(self, path: Path) -> None:
        source = read_text(path)
        try:
            self._inner = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing narrower
            raise CandelabraError(f"{path} is not a valid tokenizer: {error}") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        self._added = self._inner.get_added_tokens_decoder()
        self._byte_level = self._join(["a", "Ġ"]) == "a "
        # The reasoning parser must see its tags, even where a tokenizer calls them special.
        self.special = frozenset(
            token
            for token, added in self._added.items()
            if added.special and added.content not in (OPEN, CLOSE)
        )
        self.longest_token: int = max(map(len, self._inner.get_vocab()), default=0)  # in characters
        self.piece = cache(self._piece)

    def encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        # The batch call releases the GIL; the single one does not.
        encodings: list[tokenizers.Encoding] = self._inner.encode_batch(
            [text], add_special_tokens=add_special_tokens
        )
        return encodings[0]

    def find(self, spelling: str) -> int | None:
        token: int | None = self._inner.token_to_id(spelling)
        return token

    def label(self, token: int) -> str:
        """How logprobs name a token. Parts of a character are spelled out, so that they stay distinct."""
        piece = self.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _piece(self, token: int, first: bool = False) -> bytes:
        """The bytes that a token adds to a text. SentencePiece drops a space from the text's first token."""
        spelling: str | None = self._inner.id_to_token(token)
        if spelling is None:  # a model's vocabulary is often padded past its tokenizer's
            return b""
        if self._byte_level:
            if token in self._added or not ALPHABET.keys() >= set(spelling):
                return spelling.encode()
            return bytes(ALPHABET[letter] for letter in spelling)
        if byte := FALLBACK_BYTE.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return (self._join([spelling]) if first else self._join(["a", spelling])[1:]).encode()

    def _join(self, spellings: list[str]) -> str:
        decoder = self._inner.decoder
        return str(decoder.decode(spellings)) if decoder else " ".join(spellings)


class Detokenizer:
    """Tokens in, whole characters out. A character that is never finished is never shown."""

    def __init__(self, tokenizer: Tokenizer, skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._first = True

    def feed(self, token: int) -> str:
        special = token in self._tokenizer.special
        if special and self._skip_special:
            return ""
        piece = self._tokenizer.piece(token, self._first)
        self._first &= special
        return self._utf8.decode(piece)
