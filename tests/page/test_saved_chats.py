"""Conversations in the browser's storage, and in exports. Every release must open export_v1.json as it is."""

import json

from playwright.sync_api import expect

from tests.api.fake import HANG
from tests.page.browser import SAMPLE, act, ask, bring, button, export, said, send, titles


def contents(exported):
    return {message["content"] for chat in exported["conversations"] for message in chat["messages"]}


def test_version_1_opens_and_is_exported_unchanged(page, server):
    sample = json.loads(SAMPLE)
    sample["conversations"][0]["pinned"] = sample["conversations"][0]["messages"][0]["starred"] = True
    bring(page, json.dumps(sample), "Imported 2 chats.")
    assert export(page) == sample

    page.get_by_role("link", name="Snow in Tromsø").click()
    expect(said(page)).to_have_text(["Is it like this in Tromsø? ❄️🕯️", "", "It is snowing, at -4 °C."])
    expect(page.get_by_alt_text("Attached image", exact=True)).to_have_js_property("naturalWidth", 4)
    expect(page.locator("pre")).to_have_text(['{"city": "Tromsø"}', "snow, -4"])
    figures = [
        "25.0 tokens/s",
        "11 tokens",
        "first in 125 ms",
        "1,024 of 1,200 cached",
        "75% drafts accepted",
    ]
    expect(page.locator(".stats li")).to_have_text(figures)

    page.get_by_label("Search chats").fill("COUNT arms")
    expect(titles(page)).to_have_text(["Candles"])
    page.get_by_label("Search chats").clear()
    expect(titles(page)).to_have_count(2)
    act(page, "Candles", "Rename")
    page.keyboard.type("Arms\n")
    act(page, "Snow", "Delete")
    button(page, "Delete chat").click()
    expect(said(page)).to_have_count(0)
    page.reload()
    expect(titles(page)).to_have_text(["Arms"])


def test_an_import_is_whole_or_nothing_and_replaces_nothing(page):
    for text, cause in [
        (SAMPLE[:-20], "it is not JSON"),
        ("[]", "it is not an export"),
        (SAMPLE.replace('"version": 1', '"version": 3'), "a later release"),
        (SAMPLE.replace('"Often"', "7"), "conversations.1.messages.1.content"),
        (SAMPLE.replace('"data:image', '"/leak?data:image'), "not an embedded image"),
        (SAMPLE.replace('"parent": null', '"parent": "m2"'), "do not lead to a first message"),
        (SAMPLE.replace('"m5"', '"m4"'), "its id is used twice"),
    ]:
        bring(page, text, cause)
    bring(page, SAMPLE, "not UTF-8", "cp1252")
    expect(titles(page)).to_have_count(0)

    bring(page, SAMPLE, "Imported 2 chats.", "utf-16")
    page.get_by_role("link", name="Candles").click()
    expect(said(page)).to_have_count(2)
    ask(page, "Later")
    bring(page, SAMPLE, "Imported 0 chats. Already here: 2.", "utf-8-sig")
    bring(page, SAMPLE.replace("Often", "Seldom").replace('"m5"', '"m6"'), "Imported 2 chats.")
    chats = {chat["title"]: len(chat["messages"]) for chat in export(page)["conversations"]}
    assert chats == {"Snow in Tromsø": 6, "Candles": 4, "Candles (imported)": 2}


def test_two_tabs_lose_nothing_of_each_other(page, server):
    ask(page, "Shared")
    other = page.context.new_page()
    other.goto(page.url)
    server.say("</think>Slow", end=HANG)
    send(page, "Left")
    expect(said(other)).to_have_text(["Shared", "Yes.", "Left", "Slow"])
    expect(other.locator(".note").last).to_contain_text("Unfinished")

    server.say("</think>Quick")
    act(other, "Shared", "Rename")
    other.keyboard.type("Ours\n")
    ask(other, "Right")
    button(page, "Stop").click()
    expect(other.locator(".note")).to_contain_text(["Stopped."])
    expect(titles(page)).to_have_text(["Ours"])
    page.reload()
    expect(said(page)).to_have_text(["Shared", "Yes.", "Left", "Slow", "Right", "Quick"])


def test_a_full_storage_keeps_the_chat_until_there_is_room(fresh, server):
    page, tools = fresh, fresh.context.new_cdp_session(fresh)
    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    page.goto(server.url)
    server.say("</think>Yes.")
    ask(page, "Precious")
    expect(page.locator("#unsaved")).to_contain_text("storage is full")
    bring(page, SAMPLE, "Nothing was imported")
    page.get_by_role("link", name="New chat").click()
    page.get_by_role("link", name="Precious").click()
    expect(said(page)).to_have_text(["Precious", "Yes."])
    assert contents(export(page, "Export now")) == {"Precious", "Yes."}

    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    button(page, "Try again").click()
    expect(page.locator("#unsaved")).to_be_hidden()
    page.reload()
    expect(said(page)).to_have_text(["Precious", "Yes."])


def test_a_browser_that_forbids_storage_still_chats_and_exports(fresh, server):
    page = fresh
    page.add_init_script("""for (const name of ["indexedDB", "localStorage", "sessionStorage"]) {
        Object.defineProperty(window, name, { get() { throw new DOMException("Denied", "SecurityError"); } });
    }""")
    page.goto(server.url)
    page.get_by_role("combobox", name="Thinking").select_option("off")
    server.say("Yes.")
    ask(page, "Precious")
    expect(page.locator("#unsaved")).to_contain_text("Denied")
    assert contents(export(page)) == {"Precious", "Yes."}
