"""Chromium on the chat page, and what a user does there."""

import base64
import io
import json
import re
import shutil
from contextlib import contextmanager

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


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


def export(page, opener="Export all"):
    with page.expect_download() as download:
        button(page, opener).click()
    return json.loads(download.value.path().read_bytes())
