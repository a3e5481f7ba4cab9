"""Chromium on the chat page, and what a user does there."""

import base64
import io
import json
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.api.fake import wait_until

expect.set_options(timeout=60_000)

SAMPLE = Path(__file__).with_name("export_v1.json").read_text("utf-8")


@contextmanager
def chromium():
    if (path := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        # This name leads to the test's own server, but is as insecure to the browser as a LAN address.
        flags = ["--host-resolver-rules=MAP lan.internal 127.0.0.1", "--no-proxy-server", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@contextmanager
def tab(browser, **options):
    """In a profile of its own. An uncaught error or a breach of the security policy fails the test."""
    options = {"viewport": {"width": 900, "height": 600}, "reduced_motion": "reduce"} | options
    with browser.new_context(**options) as context:
        faults = []
        context.set_default_timeout(60_000)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on(
            "console",
            lambda line: re.search("Security Policy|Trusted", line.text) and faults.append(line.text),
        )
        yield context.new_page()
        assert not faults


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def draft(page):
    return page.get_by_label("Message", exact=True)


def send(page, text):
    draft(page).fill(text)
    button(page, "Send").click()


def ask(page, text):
    """Returns once the reply has ended and is saved."""
    replies = page.locator(".assistant")
    before = replies.count()
    send(page, text)
    expect(replies).to_have_count(before + 1)
    expect(button(page, "Stop")).to_be_hidden()


def said(page):
    return page.locator(".bubble, .content")


def change_settings(page, fields):
    button(page, "Settings").click()
    for label, value in fields.items():
        page.locator("#settings").get_by_label(label).fill(value)
    button(page, "Done").click()


def picture(size=(40, 30), kind="png", colour="orange"):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, kind)
    return {"name": f"picture.{kind}", "mimeType": f"image/{kind}", "buffer": file.getvalue()}


def data_url(file):
    return f"data:{file['mimeType']};base64,{base64.b64encode(file['buffer']).decode()}"


def pick(page, opener, files):
    with page.expect_file_chooser() as chooser:
        button(page, opener).click()
    chooser.value.set_files(files)


def text_file(name, content, kind="text/plain"):
    return {
        "name": name,
        "mimeType": kind,
        "buffer": content.encode() if isinstance(content, str) else content,
    }


HAND_OVER = """(node, [way, files]) => {
    const data = new DataTransfer(), options = { bubbles: true, cancelable: true };
    for (const [name, type, bytes] of files) {
        data.items.add(new File([new Uint8Array(bytes)], name, { type }));
    }
    node.dispatchEvent(way === "paste"
        ? new ClipboardEvent(way, { ...options, clipboardData: data })
        : new DragEvent(way, { ...options, dataTransfer: data }));
}"""


def hand_over(page, way, files):
    """`way` is "paste" or "drop"."""
    draft(page).evaluate(
        HAND_OVER, [way, [[one["name"], one["mimeType"], list(one["buffer"])] for one in files]]
    )


def file_of(*conversations):
    return json.dumps({"format": "candelabra-chats", "version": 1, "conversations": conversations})


def tree(title, *messages, **fields):
    """A chat of (id, parent, fields). An id that begins with q is the user's, and is also its text."""
    records = [
        {"id": name, "parent": parent, "created": time, "content": name}
        | ({"role": "user"} if name[0] == "q" else {"role": "assistant", "finish": "stop"})
        | dict(*more)
        for time, (name, parent, *more) in enumerate(messages)
    ]
    return {"id": title, "title": title, "updated": 1, "messages": records} | fields


def export(page, opener="Export all"):
    with page.expect_download() as download:
        button(page, opener).click()
    return json.loads(download.value.path().read_bytes())


def bring(page, text, answer, encoding="utf-8"):
    file = {"name": "chats.json", "mimeType": "application/json", "buffer": text.encode(encoding, "ignore")}
    pick(page, "Import", file)
    expect(page.locator(".toast")).to_contain_text(answer)
    button(page, "Dismiss").click()


def titles(page):
    return page.locator("#chats .title")


def act(page, title, action):
    row = page.locator(".row", has_text=title)
    row.hover()
    button(row, action).click()


def open_chat(page, title):
    page.locator("#sidebar").get_by_role("link", name=title).click()
    expect(page.locator("#title")).to_contain_text(title)


def asked(page, text):
    """Sends a message, and gives the request's body."""
    with page.expect_request("**/v1/chat/completions") as request:
        ask(page, text)
    return request.value.post_data_json


def hold_requests(page):
    """Chat requests wait in the list that this gives, until the test lets each go on or answers it."""
    held = []
    page.route("**/v1/chat/completions", lambda route: held.append(route))
    return held


def next_held(page, held):
    wait_until(lambda: page.evaluate("true") and held)  # Playwright hands over routes only during a call
    return held.pop()
