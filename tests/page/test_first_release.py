"""What the first release saved must open whole in every later one.

Its own page (commit cb12322), in Chromium, wrote the files in first_release/: export.json by "Export all",
and storage.json is all that the browser held just then. Never edit them or write them anew.
"""

import json
from pathlib import Path

from playwright.sync_api import expect

from tests.page.browser import asked, bring, button, draft, export, open_chat, said, titles

FOLDER = Path(__file__).with_name("first_release")
EXPORT = (FOLDER / "export.json").read_text("utf-8")
STORAGE = json.loads((FOLDER / "storage.json").read_text("utf-8"))

FILL_STORAGE = """(saved) => new Promise((done) => {
    Object.assign(localStorage, saved.localStorage);
    Object.assign(sessionStorage, saved.sessionStorage);
    const opening = indexedDB.open(saved.database.name, saved.database.version);
    opening.onupgradeneeded = () => {
        for (const [name, records] of Object.entries(saved.database.stores)) {
            const store = opening.result.createObjectStore(name);
            for (const { key, value } of records) store.put(value, key);
        }
    };
    opening.onsuccess = () => done(opening.result.close());
})"""


def test_its_export_opens_whole(page):
    bring(page, EXPORT, "Imported 3 chats.")
    assert export(page) == json.loads(EXPORT)


def test_its_storage_opens_whole_and_its_chats_go_on(blank, server):
    page = blank
    page.goto(f"{server.url}/version")
    page.evaluate(FILL_STORAGE, STORAGE)
    page.goto(f"{server.url}/{STORAGE['address']}")
    expect(titles(page)).to_have_count(3)
    expect(said(page)).to_have_text(["Tell a story.", "Once upon"])
    expect(draft(page)).to_have_value("Not sent yet: é")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    assert export(page) == json.loads(EXPORT)

    open_chat(page, "Tromsø")
    expect(said(page).last).to_have_text("Det snør, -4 °C. 雪")
    expect(page.locator("pre")).to_have_text(['{"city": "Tromsø"}', "snø, -4"])
    expect(page.locator(".attached img").last).to_have_js_property("naturalWidth", 6)

    open_chat(page, "Candles")
    button(page, "Previous version").click()
    server.say("</think>Sju.")
    body = asked(page, "And now?")
    texts = ["Svar på norsk.", "How many arms?\n\tCount them.", "Often", "And now?"]
    assert [message["content"] for message in body["messages"]] == texts
    assert (body["temperature"], body["top_k"], len(body["tools"])) == (0.25, 7, 1)
    assert export(page)["conversations"][0]["system"] == "Svar på norsk."
