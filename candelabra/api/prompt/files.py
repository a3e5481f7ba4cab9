"""From a file in a request to its text. No URL is ever fetched.

This work is slow: call it from a worker.
"""

import codecs
import re
import sys
from functools import partial
from urllib.parse import unquote_to_bytes

from candelabra.api.http import limits
from candelabra.api.prompt import pdfs
from candelabra.api.prompt.conversation import note, paragraphs
from candelabra.api.prompt.images import decode_base64
from candelabra.api.prompt.recent import CacheKey, RecentCache, cache_key
from candelabra.api.workers.pausable import run_errand, yield_point
from candelabra.errors import RequestError

CACHE_BYTES = 64 << 20
ENTRY_BYTES = 400  # what an entry of the cache takes besides its text
DATA_URL = re.compile(r"data:([^,]{0,200}?)(;base64)?,", re.IGNORECASE)
SNIFFED = 8000  # bytes. Like git, we take a file for binary if it has a NUL among them.
STRETCH = 1 << 16  # characters that are unescaped between two yield points

# UTF-32 comes first, as its little-endian mark begins with that of UTF-16.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Not any of Python's codecs: some are no character sets, and can yield half a surrogate pair.
CHARSET = re.compile(
    r'charset="?(utf-(?:16|32)(?:[lb]e)?|iso-8859-(?:1[013-6]|[1-9])|latin1|windows-125[0-8]|koi8-[ru]'
    r"|shift_jis|euc-jp|euc-kr|gbk|gb2312|gb18030|big5)\b"
)


class Files:
    """Reads PDFs and text files, and keeps what the latest PDFs gave, be that a refusal."""

    def __init__(self) -> None:
        self._pdfs: RecentCache[tuple[bool, str]] = RecentCache(  # whether it was read; the text or why not
            CACHE_BYTES, lambda outcome: ENTRY_BYTES + sys.getsizeof(outcome[1])
        )

    def read(self, url: str, owner: bytes) -> str:
        key = cache_key(url, owner)
        if (outcome := self._pdfs.find(key)) is None:
            media_type, data = decode_url(url)
            limits.FILE.check(len(data))
            if not (pdfs.is_pdf(data) or media_type.startswith("application/pdf")):
                return decode_text(data, media_type)
            outcome = run_errand(partial(self._read_pdf, key, data))
        was_read, text = outcome
        if not was_read:
            raise RequestError(text)
        return text

    async def _read_pdf(self, key: CacheKey, data: bytes) -> tuple[bool, str]:
        if (outcome := self._pdfs.find(key)) is None:  # another request may have read it by now
            try:
                outcome = True, await pdfs.extract_text(data)
            except RequestError as error:
                outcome = False, str(error)
            self._pdfs.keep(key, outcome)
        return outcome


def decode_url(url: str) -> tuple[str, bytes]:
    """The media type, with its parameters, and the bytes."""
    if not (header := DATA_URL.match(url)):
        raise RequestError("its `data:` URL is not valid")
    if header[2]:
        return header[1].lower(), decode_base64(url, header.end()).getvalue()
    pieces, start = [], header.end()
    while start < len(url):
        yield_point()
        stop = start + STRETCH
        if (escape := url.find("%", stop - 2, stop)) >= 0:  # it would be cut in two
            stop = escape
        pieces.append(unquote_to_bytes(url[start:stop]))
        start = stop
    return header[1].lower(), b"".join(pieces)


def decode_text(data: bytes, media_type: str) -> str:
    """By its byte-order mark, or else by the URL's `charset`, or else as UTF-8."""
    declared = CHARSET.search(media_type)
    marked = (encoding for mark, encoding in MARKS.items() if data.startswith(mark))
    encoding = next(marked, declared[1] if declared else "utf-8")
    if "\0" in data[:SNIFFED].decode(encoding, "replace"):
        raise RequestError("it is neither a PDF nor text")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        loss = note(f"the bytes that are not valid {encoding}, for which \ufffd stands")
        return paragraphs(loss, data.decode(encoding, "replace"))
