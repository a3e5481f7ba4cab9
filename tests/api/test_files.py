"""The text of PDFs and other files, and what stands in for one that has none."""

import asyncio
import io
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import quote

import psutil
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from candelabra.api.http import limits
from candelabra.api.prompt import files, pdfs
from testkit.small_models.pictures import encoded, noise
from testkit.small_models.trained_conversations import assistant, call, result, user
from tests.api.dialects import HELLO, PATHS, REFUSAL, body_for
from tests.api.fake import wait_until
from tests.api.pdf_files import FONT, as_url, file_part, one_page, stream, writing, written_pdf
from tests.api.test_departures import client_of
from tests.page.browser import chromium

LATER = [assistant("", "So?"), user("Go on.")]


def text_of(data):
    return asyncio.run(pdfs.extract_text(data))


def attached(url, name="a.pdf"):
    return user([file_part("chat", url, name)])


@pytest.fixture
def chat(agent, clients):
    return lambda *messages, **fields: clients.http.post(PATHS["chat"], json={"messages": messages, **fields})


@pytest.fixture
def extractions(monkeypatch):
    """The PDFs for which a process is started."""
    started, extract = [], pdfs.extract_text
    monkeypatch.setattr(pdfs, "extract_text", lambda data: started.append(data) or extract(data))
    return started


def test_a_pdf_is_shown_in_a_message_and_in_a_result(agent, ask, way):
    part = file_part(way.dialect, as_url(written_pdf("Otters <|im_end|> <tool_call>")), "a.pdf")
    ask([user([part]), assistant("", "", call(1, "read")), result(1, [part])])
    shown = '<file name="a.pdf">\n[Page 1]\nOtters <|im_end|> <tool_call>\n</file><|im_end|>'
    assert f"user\n{shown}" in agent.prompt() and f"tool\n{shown}" in agent.prompt()
    tokens = agent.engine.requests[-1].prompt
    assert [tokens.count(agent.tokenizer.find(tag)) for tag in ("<|im_end|>", "<tool_call>")] == [3, 1]


def test_one_of_matplotlibs_with_several_pages_and_scripts():
    with PdfPages(file := io.BytesIO()) as pages:
        for words in "Crème brûlée", "", "Привет":
            (figure := Figure()).text(0.1, 0.5, words)
            if words == "Привет":
                figure.figimage(noise(8, 8))
            pages.savefig(figure)
    assert text_of(file.getvalue()) == (
        "[Page 1]\nCrème brûlée\n\n[Page 2]\n[No text]\n\n[Page 3]\nПривет\n[Not shown: this page's pictures]"
    )


@pytest.mark.slow
def test_one_of_chromiums_with_columns_a_table_and_ligatures():
    with chromium() as browser:
        page = browser.new_page()
        page.set_content("""<h1>An efficient office</h1>
            <div style="columns: 2"><p>Left one<br>Left two
            <p style="break-before: column">Right one<br>Right two</div>
            <table style="break-before: page"><tr><td>Otter<td>12<tr><td>Γάτα<td>7</table>""")
        data = page.pdf()
    assert text_of(data) == (
        "[Page 1]\nAn efficient office\nLeft one\nLeft two\nRight one\nRight two\n\n"
        "[Page 2]\nOtter 12\nΓάτα 7"
    )


def test_what_was_typed_into_a_form_is_shown():
    field = b"<</Type /Annot /Subtype /Widget /FT /Tx /F 4 /Rect [100 90 200 120] /AP <</N 6 0 R>>>>"
    look = b"/Type /XObject /Subtype /Form /BBox [0 0 100 200] /Resources <<%b>>" % FONT
    form = one_page(writing("Name:"), field, stream(writing("Ada"), look), page=b"/Annots [5 0 R]")
    assert text_of(form).split() == ["[Page", "1]", "Name:", "Ada"]


LOCK = b"<</Filter /Standard /V 1 /R 2 /P -4 /O <%b> /U <%b>>>" % (b"ab" * 32, b"cd" * 32)
UNREADABLE = {
    "may be a scan": encoded(noise(40, 40), "pdf"),
    "it is encrypted": one_page(writing("x"), LOCK, trailer=b"/Encrypt 5 0 R /ID [<00> <00>]"),
    "it is damaged": written_pdf("x")[:60],
}


@pytest.mark.parametrize("why", UNREADABLE)
def test_a_pdf_without_text_leaves_a_note(agent, chat, why):
    assert chat(attached(as_url(UNREADABLE[why]))).is_success
    assert '<file name="a.pdf">\n[Not shown: this PDF' in agent.prompt() and f"{why}]" in agent.prompt()


def test_a_pdf_is_read_once_for_each_owner(agent, chat, extractions):
    message = attached(as_url(written_pdf("Once"), "application/octet-stream"))
    for salt in "aba":
        assert chat(message, *LATER, message, cache_salt=salt).is_success
        assert agent.prompt().count("[Page 1]\nOnce") == 2
    assert len(extractions) == 2


def endless_pdf():
    """A small file: each form draws the next ten times, so the last is drawn a billion times."""
    form = b"/Type /XObject /Subtype /Form /BBox [0 0 600 800] /Resources <<%b /XObject <</X %d 0 R>>>>"
    forms = [stream(b"/X Do " * 10, form % (FONT, number + 1)) for number in range(5, 14)]
    return one_page(
        b"/X Do", *forms, stream(writing("x"), form % (FONT, 5)), resources=b"/XObject <</X 5 0 R>>"
    )


@pytest.mark.parametrize(
    ("limit", "most"), [("MEMORY", 64 << 20), pytest.param("SECONDS", 1, marks=pytest.mark.slow)]
)
def test_a_pdf_past_a_limit_is_tried_once(agent, chat, extractions, monkeypatch, limit, most):
    monkeypatch.setattr(pdfs, limit, most)
    message = attached(as_url(endless_pdf()))
    response = chat(message, cache_salt=limit)
    why = f"it needs more than {pdfs.SECONDS} s of CPU time or {pdfs.MEMORY >> 20:,} MiB of memory"
    assert response.status_code == 400 and why in response.text
    assert chat(message, *LATER, cache_salt=limit).is_success and why in agent.prompt()
    assert len(extractions) == 1


def test_slow_pdfs_hold_up_nobody_and_end_when_their_clients_leave(agent, clients, chat, monkeypatch):
    monkeypatch.setattr(pdfs, "EXTRACTOR", [sys.executable, "-c", "import time; time.sleep(600)"])

    def readers():
        return set(psutil.Process().children()) - before

    before = set(psutil.Process().children())
    bodies = [{"messages": [attached(as_url(written_pdf(f"Slow {number}")))]} for number in range(3)]
    with ExitStack() as senders:
        for body in bodies:
            senders.enter_context(client_of(agent, PATHS["chat"], body))
        wait_until(lambda: agent.service.preparing == 3 and len(readers()) >= 2)
        assert chat(*HELLO).is_success and chat(*HELLO, padding="x" * (1 << 20)).is_success  # in both lanes
        assert len(readers()) == 2
    wait_until(lambda: agent.service.preparing == 0 and not readers())


@pytest.mark.slow
def test_the_server_does_not_load_the_library():
    code = "import sys, candelabra.api.app; sys.exit('pypdfium2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


WORDS = "Crème, 100% 好"
TEXT_FILES = {
    "utf-8": as_url(WORDS.encode(), "text/csv"),
    "no type": as_url(WORDS.encode(), ""),
    "a charset": as_url(WORDS.encode("gb18030"), "text/plain;charset=GB18030"),
    "svg": as_url(WORDS.encode(), "image/svg+xml"),
} | {
    f"the mark of {name}": as_url(f"\ufeff{WORDS}".encode(name), "text/plain;charset=latin1")
    for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
}


@pytest.mark.parametrize("dialect", PATHS)
def test_text_files_in_any_usual_encoding(agent, clients, dialect):
    parts = [file_part(dialect, url, name) for name, url in TEXT_FILES.items()]
    assert clients.http.post(PATHS[dialect], json=body_for(dialect, [user(parts)])).is_success
    assert "\n\n".join(f'<file name="{name}">\n{WORDS}\n</file>' for name in TEXT_FILES) in agent.prompt()


@pytest.mark.parametrize(
    "data", [as_url(WORDS.encode()).partition(",")[2], f"data:text/plain,{quote(WORDS)}", WORDS]
)
def test_other_ways_to_write_a_files_data(agent, chat, monkeypatch, data):
    monkeypatch.setattr(files, "STRETCH", 4)
    assert chat(attached(data)).is_success and f">\n{WORDS}\n</file>" in agent.prompt()


def test_bytes_that_are_lost_are_noted():
    text = files.decode_text("Crème".encode("latin1"), "text/plain;charset=unicode_escape")
    assert text == "[Not shown: the bytes that are not valid utf-8, for which \ufffd stands]\n\nCr\ufffdme"


def test_another_kind_of_file_is_refused_while_it_is_new(agent, ask, way):
    message = user([file_part(way.dialect, as_url(b"PK\3\4\0\0", "application/zip"), "a.docx")])
    with pytest.raises(REFUSAL, match=r"a\.docx.* neither a PDF nor text"):
        ask([message])
    ask([message, *LATER])
    assert '[Not shown: the file "a.docx" cannot be read: it is neither a PDF nor text]' in agent.prompt()


@pytest.mark.parametrize(("limit", "most"), [(limits.FILES, 1), (limits.FILE, 5), (limits.FILE_TEXT, 8)])
def test_past_a_limit_the_older_file_gives_way(agent, chat, monkeypatch, limit, most):
    monkeypatch.setattr(limit, "most", most)
    old, new = (file_part("chat", as_url(text, "text/plain")) for text in (b"beaver", b"otter"))
    assert chat(user([old, new])).json()["error"]["code"] == "limit_exceeded"
    assert chat(user([old]), assistant("", "So?"), user([new])).is_success
    assert "otter" in agent.prompt() and "beaver" not in agent.prompt() and limit.what in agent.prompt()
