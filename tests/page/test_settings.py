"""The settings, a chat's own system prompt, and the API key."""

import json

import pytest
from playwright.sync_api import expect

from tests.api.fake import serve_agent
from tests.page.browser import ask, asked, bring, button, change_settings, draft, export, open_chat, said
from tests.page.conftest import serving


def system(body):
    return [message["content"] for message in body["messages"] if message["role"] == "system"]


def test_a_chat_keeps_its_system_prompt(page):
    ask(page, "Plain")
    change_settings(page, {"System prompt": "Rhyme."})
    assert system(asked(page, "Still plain")) == []
    open_chat(page, "New chat")
    assert system(asked(page, "Poem")) == ["Rhyme."]
    change_settings(page, {"System prompt": "Shout."})
    page.reload()
    expect(said(page)).to_have_count(2)
    assert system(asked(page, "More")) == ["Rhyme."]
    change_settings(page, {"This chat's own prompt": "Whisper."})
    assert system(asked(page, "Softly")) == ["Whisper."]

    exported = export(page)
    assert [chat["system"] for chat in exported["conversations"]] == ["Whisper.", ""]
    exported["conversations"][0] |= {"id": "moved", "title": "Moved"}
    bring(page, json.dumps(exported), "Imported 1 chat.")
    open_chat(page, "Moved")
    assert system(asked(page, "Again")) == ["Whisper."]


def test_a_refused_value_never_holds_and_a_comma_is_a_decimal_point(page):
    change_settings(page, {"Temperature": "0.5"})
    button(page, "Settings").click()
    typed = {"Temperature": "1000", "Token limit": "1,000", "Seed": "1.5", "Tools": "[7]", "Top-p": "0,7"}
    for label, text in typed.items():
        page.locator("#settings").get_by_label(label).select_text()
        page.keyboard.type(text)
    page.keyboard.press("Enter")
    expect(page.locator("#settings [name]:invalid")).to_have_count(4)
    page.keyboard.press("Escape")
    expect(page.locator(".toast")).to_contain_text("Temperature was not changed. It must be from 0 to 100.")
    body = asked(page, "Hello")
    assert (body["temperature"], body["top_p"]) == (0.5, 0.7)
    assert not body.keys() & {"max_tokens", "seed", "tools"}

    page.evaluate("localStorage['candelabra.1.min_p'] = '7'")  # the first release kept such values
    draft(page).fill("Again")
    draft(page).press("Enter")
    expect(page.locator("#refusal")).to_contain_text("Change min_p in Settings.")


@pytest.mark.slow
def test_a_key_is_typed_only_into_its_own_field(blank, tmp_path):
    page, field = blank, blank.locator("#key-form input")
    with serve_agent(tmp_path, api_keys=("secret",)) as server:
        serving(server)
        held = []
        page.route("**/ui/status", lambda route: held.append(route), times=1)
        with page.expect_request("**/ui/status"):
            page.goto(server.url)
        page.keyboard.type("early")  # before the page knows that it needs a key
        held.pop().continue_()
        for key, note in ("wrong", "needs an API key"), ("secret", "refused"):
            expect(page.locator("#key-note")).to_contain_text(note)
            expect(field).to_be_focused()
            page.keyboard.type(f"{key}\n")
        expect(page.locator("body")).to_have_attribute("data-state", "ready")
        expect(draft(page)).to_be_focused()
        expect(draft(page)).to_be_empty()

        change_settings(page, {"API key": ""})
        expect(field).to_be_visible()
        expect(field).to_be_empty()
        page.goto("about:blank")
