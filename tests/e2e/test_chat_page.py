"""The chat page in a real browser, first over a scripted engine and then with a real model."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from candelabra.comm.messages import Heartbeat
from tests.api.fake import CAPACITY, FAIL, HANG, serve_fake, wait_until
from tests.e2e.server import SMOL, serve

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 360, "height": 640}) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
        assert not faults


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    with serve_fake(tmp_path_factory.mktemp("model")) as server:
        yield server


@pytest.fixture
def server(running_server):
    running_server.engine.reset()
    return running_server


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def last_prompt(server):
    return b"".join(map(server.tokenizer.piece, server.engine.requests[-1].prompt)).decode()


def test_each_ranks_progress_shows_until_the_model_is_ready(server, page):
    server.engine.capacity = None
    server.engine.heartbeats = [Heartbeat("loading", 1 << 30, 4 << 30, 0), Heartbeat("starting", 0, 0, 0)]
    page.goto(server.url)
    page.get_by_label("Message").fill("Hello")
    expect(page.locator(".rank")).to_have_text(["Rank 0: loading1.0 of 4.0 GiB", "Rank 1: starting"])
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    server.engine.capacity = CAPACITY
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    expect(page.locator("#status")).to_be_hidden()
    expect(page.locator("#model")).to_have_text("scripted")


def test_reasoning_folds_and_markup_stays_text(server, page):
    markup = "<b>bold</b><img src=x>" + "w" * 80
    server.say(f"<think>\n{markup}\n</think>\n\n{markup}")
    page.goto(server.url)
    send(page, markup)
    expect(page.locator(".content")).to_have_text(markup)
    expect(page.locator(".reasoning")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning")).to_be_visible()
    expect(page.locator("#messages b, #messages img")).to_have_count(0)
    assert page.locator("main").evaluate("main => main.scrollWidth <= innerWidth")


def test_stop_keeps_the_partial_reply_and_new_chat_forgets_it(server, page):
    server.say("Partial", end=HANG)
    page.goto(server.url)
    send(page, "First")
    expect(page.locator(".content")).to_have_text("Partial")
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: server.engine.running == 0)

    send(page, "Second")
    expect(page.locator(".content")).to_have_text(["Partial", "Partial"])
    assert "First" in last_prompt(server) and "Partial" in last_prompt(server)

    page.get_by_role("button", name="New chat").click()
    wait_until(lambda: server.engine.running == 0)
    send(page, "Third")
    expect(page.locator("article")).to_contain_text(["Third", "Partial"])
    assert last_prompt(server) == "<|im_start|>user\nThird<|im_end|>\n<|im_start|>assistant\n"


def test_errors_are_shown_and_the_chat_goes_on(server, page):
    server.say("Half", end=FAIL)
    page.goto(server.url)
    send(page, "long " * 300)
    expect(page.locator(".error")).to_contain_text("maximum context length")
    send(page, "Short")
    expect(page.locator(".error").last).to_contain_text("not finite")


def test_the_real_command_loads_and_chats(page):
    with serve(SMOL, "--ui-server", ready=False) as server:
        page.goto(server.url)
        expect(page.locator(".rank")).to_contain_text("Rank 0")
        server.wait_for_log("is ready after")
        send(page, "What is the capital of France?")
        expect(page.locator(".content")).to_contain_text(re.compile(r"\w"))  # sampled, so any words
        expect(page.locator(".error")).to_have_count(0)
