"""What is typed is not lost, stays in its chat, and is sent only when asked."""

import json

import pytest
from playwright.sync_api import expect

from tests.api.fake import HANG
from tests.page.browser import (
    SAMPLE,
    ask,
    bring,
    button,
    change_settings,
    data_url,
    draft,
    hold_requests,
    next_held,
    open_chat,
    pick,
    picture,
    said,
    send,
)


def test_each_chat_has_its_own_draft_and_a_reload_keeps_the_images(page):
    bring(page, SAMPLE, "Imported")
    images = page.locator("#attachments img")
    draft(page).fill("For a new chat")
    pick(page, "Attach files", [picture()])
    expect(images).to_have_count(1)
    open_chat(page, "Candles")
    expect(draft(page)).to_be_empty()
    expect(images).to_have_count(0)
    draft(page).fill("For candles")

    page.reload()
    expect(draft(page)).to_have_value("For candles")
    open_chat(page, "New chat")
    expect(draft(page)).to_have_value("For a new chat")
    expect(images).to_have_attribute("src", data_url(picture()))

    page.evaluate("new Promise((done) => indexedDB.deleteDatabase('candelabra-drafts').onsuccess = done)")
    page.reload()
    expect(page.locator(".toast")).to_contain_text("did not keep 1 file")


@pytest.mark.slow
def test_a_late_answer_goes_to_the_chat_that_asked(page):
    bring(page, SAMPLE, "Imported")
    held = hold_requests(page)
    send(page, "Same words")
    open_chat(page, "Candles")
    draft(page).fill("Same words, other chat")
    with page.expect_response("**/v1/chat/completions"):
        next_held(page, held).fulfill(status=400, json={"error": {"message": "Too long."}})
    open_chat(page, "Snow")
    open_chat(page, "New chat")
    expect(page.locator("#refusal")).to_have_text("Too long.")

    button(page, "Send").click()
    draft(page).fill("Same words and the next")
    open_chat(page, "Candles")
    next_held(page, held).continue_()
    expect(page.locator("#chats .title")).to_have_count(3)
    expect(draft(page)).to_have_value("Same words, other chat")
    open_chat(page, "Same words")
    expect(draft(page)).to_have_value(" and the next")
    expect(page.locator("#refusal")).to_be_empty()


@pytest.mark.slow
def test_an_open_edit_outlives_other_versions_chats_and_a_reload(page):
    sample = json.loads(SAMPLE)
    follow_up = {"id": "m6", "parent": "m4", "role": "user", "created": 1798189206000, "content": "And now"}
    sample["conversations"][0]["messages"].append(follow_up)
    bring(page, json.dumps(sample), "Imported")
    edited = page.get_by_label("Edited text")
    open_chat(page, "Snow")
    button(page, "Edit").last.click()
    page.keyboard.type(" in Oslo?")
    button(page, "Next version").click()
    expect(edited).to_have_count(0)
    button(page, "Previous version").click()
    expect(edited).to_have_value("And now in Oslo?")
    open_chat(page, "Candles")
    expect(edited).to_have_count(0)
    page.go_back()
    page.reload()
    expect(edited).to_have_value("And now in Oslo?")
    button(page, "Cancel").click()
    page.reload()
    expect(said(page).last).to_have_text("And now")


@pytest.mark.slow
def test_a_typed_tool_result_outlives_a_reload(page, server):
    change_settings(page, {"Tools": '{"type": "function", "function": {"name": "get_time"}}'})
    server.say("</think><tool_call>\n<function=get_time>\n</function>\n</tool_call>")
    ask(page, "When?")
    page.get_by_label("Result of get_time").fill("noon")
    page.reload()
    expect(page.get_by_label("Result of get_time")).to_have_value("noon")


def test_a_second_click_or_key_sends_nothing(page, server):
    server.say("</think>Partial", end=HANG)
    for presses in "mouse", "keyboard":
        send(page, "Go")
        expect(page.locator("[aria-busy=true] .content")).to_have_text("Partial")
        draft(page).fill("Half a thou")
        if presses == "mouse":
            button(page, "Stop").hover()
            page.mouse.down()
            page.mouse.up()
        else:
            button(page, "Stop").press("Enter")
        expect(button(page, "Stop")).to_be_hidden()
        if presses == "mouse":
            page.mouse.down()
            page.mouse.up()
        else:
            page.keyboard.press("Enter")
        expect(button(page, "Send")).to_be_enabled()
        expect(draft(page)).to_have_value("Half a thou")

    button(page, "Edit").last.click()
    button(page, "Resend").dispatch_event("click", {"detail": 2})  # the second half of a double click on Edit
    expect(button(page, "Resend")).to_be_enabled()
    assert len(server.engine.requests) == 2
