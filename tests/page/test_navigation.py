"""The reader comes back to what they left: a version, a running reply, a place, a theme."""

import json

import pytest
from playwright.sync_api import expect

from tests.api.fake import HANG
from tests.page.browser import (
    SAMPLE,
    bring,
    button,
    export,
    file_of,
    hold_requests,
    next_held,
    open_chat,
    said,
    send,
    tab,
    titles,
    tree,
)


def turn(page, text, way):
    button(page.locator("article").filter(has=page.get_by_text(text, exact=True)), f"{way} version").click()


def test_a_version_comes_back_with_the_branch_that_was_left(page):
    forks = [("q1", None), ("a1", "q1"), ("q2", "a1"), ("b1", "q2"), ("b2", "q2"), ("a2", "q1"), ("q3", None)]
    bring(page, file_of(tree("Forks", *forks, current="b1")), "Imported")
    open_chat(page, "Forks")
    left = ["q1", "a1", "q2", "b1"]
    turn(page, "a1", "Next")
    turn(page, "q1", "Next")
    expect(said(page)).to_have_text(["q3"])
    backup = export(page)
    page.reload()
    turn(page, "q3", "Previous")
    expect(said(page)).to_have_text(["q1", "a2"])
    turn(page, "a2", "Previous")
    expect(said(page)).to_have_text(left)

    button(page, "Edit").first.click()  # a new version leaves the branch too
    button(page, "Resend").click()
    expect(said(page)).to_have_text(["q1", "Yes."])
    turn(page, "q1", "Next")
    expect(said(page)).to_have_text(left)
    bring(page, json.dumps(backup), "Already here: 1.")


@pytest.mark.parametrize("elsewhere", ["Status", pytest.param("Candles", marks=pytest.mark.slow)])
def test_back_finds_a_reply_that_began_while_the_reader_was_away(page, server, elsewhere):
    bring(page, SAMPLE, "Imported")
    server.say("</think>Partial", end=HANG)
    held = hold_requests(page)
    send(page, "Go")
    open_chat(page, elsewhere)
    next_held(page, held).continue_()
    expect(titles(page)).to_have_count(3)
    page.go_back()
    expect(said(page)).to_have_text(["Go", "Partial"])
    button(page, "Stop").click()
    open_chat(page, "New chat")
    expect(said(page)).to_have_count(0)


@pytest.mark.slow
def test_back_from_the_status_follows_the_reply_or_keeps_the_readers_place(page, dictate):
    transcript, lines = page.locator("#transcript"), "Line.\n\n" * 30
    send(page, "Go")
    dictate(f"</think>{lines}Alpha")
    expect(page.get_by_text("Alpha")).to_be_in_viewport()
    open_chat(page, "Status")
    dictate(f"\n\n{lines}Beta")
    page.go_back()
    expect(page.get_by_text("Beta")).to_be_in_viewport()

    transcript.evaluate("node => node.scrollTop = 200")
    expect(button(page, "Go to the end")).to_be_visible()
    open_chat(page, "Status")
    dictate(f"\n\n{lines}Gamma", end=True)
    page.go_back()
    expect(button(page, "Regenerate")).to_be_enabled()
    expect(transcript).to_have_js_property("scrollTop", 200)


def test_the_chosen_theme_holds_before_any_module_has_loaded(page):
    button(page, "Settings").click()
    page.get_by_label("Theme").select_option("dark")
    page.route("**/static/main.js", lambda route: route.abort())
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(26, 24, 21)")


@pytest.mark.slow
def test_an_export_is_named_by_the_readers_date(browser, server):
    with tab(browser, timezone_id="America/Los_Angeles") as page:
        page.clock.set_fixed_time("2027-01-01T03:00:00Z")
        page.goto(server.url)
        bring(page, SAMPLE, "Imported")
        with page.expect_download() as download:
            button(page, "Export all").click()
        assert download.value.suggested_filename == "candelabra-2026-12-31.json"
