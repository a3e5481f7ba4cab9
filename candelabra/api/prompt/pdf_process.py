"""The program that extracts one PDF's text: `python -m ... SECONDS BYTES CHARACTERS < file.pdf`.

It is a process of its own because PDFium cannot be interrupted or shared among threads, and because a small
file can ask for any amount of time and memory. It writes msgpack: a pair for each page, of its text and
whether it has pictures, or else a string that says why the file cannot be opened.
"""

import os
import sys

import msgspec
import pypdfium2
from pypdfium2 import raw

from candelabra import system

LOCKED = raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY
# PDFium joins the halves of a word that was hyphenated at a line's end, and puts this for the hyphen.
HYPHEN = "\x02"


def read_page(document: pypdfium2.PdfDocument, index: int) -> tuple[str, bool]:
    try:
        # What was typed into a form is not a part of the page until it is flattened, and loaded anew.
        raw.FPDFPage_Flatten(document[index], raw.FLAT_NORMALDISPLAY)
        page = document[index]
        text = page.get_textpage().get_text_bounded(errors="replace")
        has_pictures = next(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]), None) is not None
    except pypdfium2.PdfiumError:  # the other pages may be sound
        return "", False
    return text.replace("\r", "").replace(HYPHEN, "-\n").strip(), has_pictures


def read_pages(data: bytes, most_characters: int) -> list[tuple[str, bool]] | str:
    """It stops at the page that passes the limit."""
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        return "it is encrypted" if error.err_code in LOCKED else "it is damaged"
    pages, characters = [], 0
    for index in range(len(document)):
        pages.append(read_page(document, index))
        characters += len(pages[-1][0])
        if characters > most_characters:
            break
    return pages


def main() -> None:
    seconds, memory, characters = map(int, sys.argv[1:])
    system.restrict_this_process(seconds, memory)
    try:
        answer = msgspec.msgpack.encode(read_pages(sys.stdin.buffer.read(), characters))
    except MemoryError:
        os.abort()  # as PDFium itself does then
    sys.stdout.buffer.write(answer)


if __name__ == "__main__":
    main()
