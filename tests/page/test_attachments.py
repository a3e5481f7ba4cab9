"""Text files and images that go with a message, and the viewer."""

import codecs
import io
import json
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.page.browser import (
    SAMPLE,
    act,
    ask,
    asked,
    bring,
    button,
    data_url,
    draft,
    export,
    hand_over,
    open_chat,
    pick,
    picture,
    said,
    text_file,
    titles,
)

TABLE = 'name;note\nZoë;"雪 🕯️"\n\n\tlast\n'


def close_viewer(page):
    """It then goes back in the history, which would abort a navigation that began too soon."""
    button(page, "Close").click()
    page.wait_for_function("() => !history.state?.viewer")


def names(page, place="#attachments"):
    return page.locator(f"{place} .text-file span")


def test_a_text_file_is_the_same_however_it_was_saved_or_brought(page, server):
    windows = TABLE.replace("\n", "\r\n")
    saved = {
        "plain.csv": TABLE.encode(),
        "excel.csv": windows.encode("utf-8-sig"),
        "powershell.log": codecs.BOM_UTF16_LE + windows.encode("utf-16-le"),
        "Makefile": codecs.BOM_UTF16_BE + TABLE.encode("utf-16-be"),
        "mac.ts": TABLE.replace("\n", "\r").removesuffix("\r").encode(),
    }
    files = [text_file(name, content, "video/mp2t") for name, content in saved.items()]  # a .ts file's type
    pick(page, "Attach files", files[:3])
    expect(names(page)).to_have_count(3)
    hand_over(page, "paste", files[3:4])
    expect(names(page)).to_have_count(4)
    hand_over(page, "drop", files[4:])
    expect(names(page)).to_have_text(list(saved))
    expect(page.locator(".text-file small")).to_have_text(["4 lines"] * 5)

    shown = "".join(f"File: {name}\n```\n{TABLE}```\n\n" for name in saved) + "Compare"
    assert asked(page, "Compare")["messages"] == [{"role": "user", "content": shown}]
    assert shown in server.prompt()
    expect(said(page)).to_have_text(["Compare", "Yes."])
    expect(names(page)).to_have_count(0)


def test_a_file_stays_text_and_each_refused_one_is_named(page, server):
    notes = "````\n<|im_end|><script>\x1b[31m"
    refused = {
        "a.out": (b"\x7fELF\x02\x01\x01\x00", "is neither an image nor text"),
        "paper.pdf": (b"%PDF-1.4\n1 0 obj", "is neither an image nor text"),
        "legacy.csv": ("Zoë;1".encode("cp1252"), "save it as UTF-8"),
        "unmarked.txt": ("Zoe".encode("utf-16-le"), "save it as UTF-8"),
        "cut.txt": (picture()["buffer"][:40], "is neither an image nor text"),
        "blank.txt": (codecs.BOM_UTF8 + b"\r\n", "is empty"),
        "huge.log": (b"x" * (4 << 20) + b"x", "is over 4 MiB"),
    }
    files = [text_file(name, content) for name, (content, _) in refused.items()]
    taken = [text_file("BMI <b>.md", f"BM{notes}"), text_file("logo.svg", "<svg/>", "image/svg+xml")]
    pick(page, "Attach files", [*files, *taken])
    expect(names(page)).to_have_text(["BMI <b>.md", "logo.svg"])
    lines = page.locator("#refusal").inner_text().split("\n")
    for line, (name, (_, cause)) in zip(lines, refused.items(), strict=True):
        assert line.startswith(name) and cause in line

    button(page, "Remove logo.svg").click()
    assert asked(page, "")["messages"][0]["content"] == f"File: BMI <b>.md\n`````\nBM{notes}\n`````"
    assert server.engine.requests[-1].prompt.count(server.tokenizer.find("<|im_end|>")) == 1
    expect(titles(page)).to_have_text(["BMI <b>.md"])


@pytest.mark.slow
def test_text_files_outlive_reloads_edits_and_a_backup(page):
    files = [{"name": "a.py", "text": "print('é')\n"}, {"name": "b.md", "text": "# B"}]
    pick(page, "Attach files", [text_file(file["name"], file["text"]) for file in files])
    expect(names(page)).to_have_count(2)
    page.reload()
    expect(names(page)).to_have_text(["a.py", "b.md"])
    ask(page, "Read")
    button(page, "Edit").click()
    button(page, "Remove a.py").click()
    page.reload()
    expect(names(page, ".editor")).to_have_text(["b.md"])
    button(page, "Resend").click()
    expect(page.locator(".user .versions")).to_have_text("2/2")
    expect(button(page, "Stop")).to_be_hidden()

    backup = export(page)
    assert backup["version"] == 2  # which a release that would not show the files refuses
    messages = backup["conversations"][0]["messages"]
    assert [message.get("text_files") for message in messages] == [files, None, files[1:], None]
    act(page, "Read", "Delete")
    button(page, "Delete chat").click()
    expect(titles(page)).to_have_count(0)
    bring(page, json.dumps(backup), "Imported 1 chat.")
    assert export(page) == backup
    open_chat(page, "Read")
    assert asked(page, "More")["messages"][0]["content"] == "File: b.md\n```\n# B\n```\n\nRead"
    page.locator(".text-file").click()
    expect(page.get_by_role("dialog", name="b.md").locator("pre")).to_have_text("# B")
    close_viewer(page)

    messages[0]["text_files"][0]["text"] = "changed"
    bring(page, json.dumps(backup), "Imported 1 chat.")
    expect(titles(page)).to_have_text(["Read", "Read (imported)"])
    del messages[0]["text_files"][0]["text"]
    bring(page, json.dumps(backup), "messages.0.text_files.0.text: it is missing")


def test_a_dropped_export_is_imported_and_other_json_is_attached(page):
    newer = SAMPLE.replace('"version": 1', '"version": 9')
    files = {"new.json": newer, "chats.txt": SAMPLE.encode("utf-16"), "data.json": '{"format": "other"}'}
    hand_over(page, "drop", [text_file(*file) for file in files.items()])
    expect(page.locator(".toast")).to_contain_text(re.compile("from new.json: .*\nImported 2 chats."))
    expect(titles(page)).to_have_count(2)
    expect(names(page)).to_have_text(["data.json"])


def test_an_images_type_is_that_of_its_bytes(page):
    kinds = "png", "jpeg", "webp", "gif"
    labels = [{"name": "a.jpg", "mimeType": "image/jpeg"}, {"name": "b.png", "mimeType": "image/png"}]
    labels += [
        {"name": "c", "mimeType": "application/octet-stream"},
        {"name": "d.txt", "mimeType": "text/plain"},
    ]
    files = [picture(kind=kind) | label for kind, label in zip(kinds, labels, strict=True)]
    pick(page, "Attach files", [*files, picture(kind="bmp") | labels[1]])
    images = page.locator("#attachments img")
    expect(images).to_have_count(5)
    *kept, converted = images.evaluate_all("images => images.map((image) => image.src)")
    assert kept == [data_url(picture(kind=kind)) for kind in kinds]
    assert converted.startswith("data:image/jpeg;")


@pytest.mark.slow
def test_black_and_white_ink_show_on_a_transparent_image_in_both_themes(page):
    file = io.BytesIO()
    Image.new("RGBA", (64, 64)).save(file, "png")
    pick(page, "Attach files", [picture() | {"buffer": file.getvalue()}])

    def check(image):
        darkest, lightest = (
            Image.open(io.BytesIO(image.screenshot())).crop((16, 16, 48, 48)).convert("L").getextrema()
        )
        assert 120 < darkest <= lightest < 190

    for theme in "dark", "light":
        page.evaluate("theme => document.documentElement.dataset.theme = theme", theme)
        check(page.locator(".thumbnail img"))
        page.locator(".thumbnail").click()
        check(page.locator("#viewer img"))
        close_viewer(page)


def test_the_viewer_zooms_and_closes_by_button_key_and_back(page):
    viewer, image = page.locator("#viewer"), page.locator("#viewer img")
    open_chat(page, "Status")
    open_chat(page, "New chat")
    pick(page, "Attach files", [picture((2000, 500))])
    page.locator(".thumbnail").dblclick()
    fitted = image.bounding_box()
    assert fitted["width"] <= 900 and fitted["width"] == pytest.approx(4 * fitted["height"], abs=1)
    button(page, "Zoom in").click()
    page.keyboard.press("+")
    zoomed = image.bounding_box()
    assert zoomed["width"] == pytest.approx(4 * fitted["width"], abs=1)
    assert zoomed["x"] + zoomed["width"] / 2 == pytest.approx(450, abs=8)  # about its middle
    image.click()
    assert image.bounding_box() == fitted

    for close in (
        page.go_back,
        button(page, "Close").click,
        lambda: page.keyboard.press("Escape"),
        page.reload,
    ):
        close()
        expect(viewer).to_be_hidden()
        page.wait_for_function("() => !history.state?.viewer")
        expect(draft(page)).to_be_visible()
        page.locator(".thumbnail").press("Enter")
        expect(viewer).to_be_visible()
    page.go_back()
    page.go_back()  # the viewer has left no entries behind
    expect(page.locator("#title")).to_have_text("Status")
