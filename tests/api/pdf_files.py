"""PDFs for tests, and each dialect's way to send a file."""

import base64
import zlib


def pdf_of(*objects, trailer=b""):
    """A whole file of these objects, which are numbered from 1. The first is the catalog."""
    data, places = b"%PDF-1.7\n", []
    for number, body in enumerate(objects, 1):
        places.append(len(data))
        data += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    table = b"".join(b"%010d 00000 n \n" % place for place in places)
    size = len(objects) + 1
    ending = b"trailer\n<</Size %d /Root 1 0 R %b>>\nstartxref\n%d\n%%%%EOF\n" % (size, trailer, len(data))
    return data + b"xref\n0 %d\n0000000000 65535 f \n%b%b" % (size, table, ending)


FONT = b"/Font <</F <</Type /Font /Subtype /Type1 /BaseFont /Helvetica>>>>"


def stream(content, entries=b""):
    packed = zlib.compress(content)
    return b"<</Length %d /Filter /FlateDecode %b>>\nstream\n%b\nendstream" % (len(packed), entries, packed)


def writing(text):
    return b"BT /F 12 Tf 20 100 Td (%b) Tj ET\n" % text.encode()


def one_page(content, *more, page=b"", resources=b"", trailer=b""):
    """`more` are the objects from number 5 on."""
    return pdf_of(
        b"<</Type /Catalog /Pages 2 0 R>>",
        b"<</Type /Pages /Kids [3 0 R] /Count 1>>",
        b"<</Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] /Contents 4 0 R /Resources <<%b %b>> %b>>"
        % (FONT, resources, page),
        stream(content),
        *more,
        trailer=trailer,
    )


def written_pdf(text):
    return one_page(writing(text))


def as_url(data, media_type="application/pdf"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def file_part(dialect, url, name="a.pdf"):
    if dialect == "chat":
        return {"type": "file", "file": {"filename": name, "file_data": url}}
    if dialect == "responses":
        return {"type": "input_file", "filename": name, "file_data": url}
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    source = {"type": "base64", "media_type": media_type, "data": data}
    return {"type": "document", "title": name, "source": source}
