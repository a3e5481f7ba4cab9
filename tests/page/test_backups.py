"""A backup comes back whole, however large it is and however often it is imported."""

import json
import random

import pytest
from playwright.sync_api import expect

from tests.api.fake import HANG, wait_until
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
    file_of,
    open_chat,
    pick,
    picture,
    said,
    send,
    titles,
)


def chat(title="Hi", reply=(), **fields):
    question = {"id": "1", "parent": None, "role": "user", "created": 1, "content": "Hi"}
    answer = {
        "id": "2",
        "parent": "1",
        "role": "assistant",
        "created": 2,
        "content": "Hello",
        "finish": "stop",
    }
    return {"id": "a", "title": title, "updated": 2, "messages": [question, answer | dict(reply)]} | fields


# Merges each case's files in turn into an empty database, and gives what changed and what is there.
MERGE = """async (cases) => {
    const database = await import("./static/database.js");
    const results = [];
    for (const files of cases) {
        const changed = [], chats = [];
        for (const conversation of files) changed.push(await database.merge([conversation]));
        for (const { id } of await database.heads()) {
            const { title, system, messages } = await database.read(id);
            chats.push([title, messages[1].content, system].filter(Boolean).join(" | "));
            await database.remove(id);
        }
        results.push([changed, chats.sort()]);
    }
    return results;
}"""


def test_an_import_adds_what_is_new_once(page):
    whole, half = chat(), chat(reply={"content": "Hel", "finish": None})
    other, third = chat(reply={"content": "Bye"}), chat(reply={"content": "Hel"})
    cases = [
        ([whole, half], [1, 0], ["Hi | Hello"]),
        ([half, whole, half], [1, 1, 0], ["Hi | Hello"]),
        ([whole, other, other], [1, 1, 0], ["Hi (imported) | Bye", "Hi | Hello"]),
        (
            [whole, other, third, other, third],
            [1, 1, 1, 0, 0],
            ["Hi (imported) | Bye", "Hi (imported) | Hel", "Hi | Hello"],
        ),
        ([whole, chat("Mine"), whole], [1, 1, 0], ["Mine | Hello"]),
        ([chat("B", renamed=5), chat("C", renamed=6), chat("A", renamed=4)], [1, 1, 0], ["C | Hello"]),
        ([chat("A"), chat("B"), chat("B")], [1, 1, 0], ["A | Hello", "B (imported) | Hello"]),
        ([whole, chat(system="S"), whole], [1, 1, 0], ["Hi | Hello | S"]),
        ([chat(system="S"), chat(system="T")], [1, 1], ["Hi (imported) | Hello | T", "Hi | Hello | S"]),
    ]
    assert page.evaluate(MERGE, [case[0] for case in cases]) == [list(case[1:]) for case in cases]


@pytest.mark.slow
def test_an_export_from_mid_reply_and_a_new_title_come_back_without_a_copy(page, server):
    server.say("</think>Once upon", end=HANG)
    send(page, "Story")
    expect(said(page).last).to_have_text("Once upon")
    early = export(page)
    early["conversations"][0]["messages"][1]["content"] = "Once"
    button(page, "Stop").click()
    act(page, "Story", "Rename")
    page.keyboard.type("Tale\n")
    expect(titles(page)).to_have_text(["Tale"])
    bring(page, json.dumps(early), "Already here: 1.")

    elsewhere = export(page)
    elsewhere["conversations"][0]["title"] = "Saga"
    elsewhere["conversations"][0]["renamed"] += 1
    bring(page, json.dumps(elsewhere), "Imported 1 chat.")
    expect(page.locator("#title")).to_have_text("Saga")
    assert export(page) == elsewhere


@pytest.mark.slow
def test_an_import_that_runs_out_of_room_is_taken_back(page):
    bring(page, file_of(chat(reply={"content": "Hel", "finish": None})), "Imported 1 chat.")
    before = export(page)
    page.evaluate("""() => {
        const put = IDBObjectStore.prototype.put;
        IDBObjectStore.prototype.put = function (value, key) {
            if (key === "last") throw new DOMException("", "QuotaExceededError");
            return put.call(this, value, key);
        };
    }""")
    longer = chat("Renamed")
    longer["messages"].append({"id": "3", "parent": "2", "role": "user", "created": 3, "content": "More"})
    bring(page, file_of(longer, chat(id="new"), chat(id="last")), "Nothing was imported")
    assert export(page) == before


def test_an_export_that_the_browser_cannot_hold_says_so(page):
    bring(page, SAMPLE, "Imported")
    page.evaluate(
        "() => { Blob.prototype.text = () => Promise.reject(new DOMException('', 'NotReadableError')) }"
    )
    button(page, "Export all").click()
    expect(page.locator(".toast.error")).to_contain_text("no room for an export")


def test_a_damaged_image_is_kept_but_does_not_end_the_chat(page):
    files = [picture((300, 200), kind) for kind in ("png", "jpeg", "webp", "gif")]
    cut = [file | {"buffer": file["buffer"][: len(file["buffer"]) * 2 // 3]} for file in files]
    mislabelled = picture(kind="bmp") | {"mimeType": "image/png"}
    broken = chat()
    broken["messages"][0]["images"] = [*map(data_url, [*cut, mislabelled]), "data:image/png;base64,?"]
    bring(page, file_of(broken), "Imported 1 chat.")
    open_chat(page, "Hi")
    expect(page.locator(".damage")).to_have_text("The model is not shown 6 damaged images.")
    assert asked(page, "Go on")["messages"][0]["content"] == "Hi"
    assert export(page)["conversations"][0]["messages"][0] == broken["messages"][0]


def test_json_is_read_in_pieces_as_it_is_read_whole(page):
    rng = random.Random(0)

    def value(depth):
        text = "".join(rng.choices('"\\[]{},:a\n\ufeff\ud83dé', k=rng.randint(0, 5)))
        children = [value(depth - 1) for _ in range(rng.randint(0, 3) if depth else 0)]
        return rng.choice([text, children, children, {f"{text}{i}": c for i, c in enumerate(children)}])

    texts = [json.dumps([value(4)]) for _ in range(300)]
    places = [rng.randrange(len(text)) for text in texts]
    texts += [text[:place] + text[place + 1 :] for text, place in zip(texts, places, strict=True)]
    differing = """async (texts) => {
        const { parseInPieces } = await import("./static/json.js");
        const outcome = (parse) => parse().then(JSON.stringify, (error) => error.name);
        const found = [];
        for (const [i, text] of texts.entries()) {
            const chunks = text.match(RegExp(`.{1,${1 + i % 7}}`, "g"));
            const inPieces = await outcome(() => parseInPieces(chunks, 1 + i % 3));
            if (inPieces !== await outcome(async () => JSON.parse(text))) found.push(text);
        }
        return found;
    }"""
    assert page.evaluate(differing, texts) == []


@pytest.mark.slow
def test_a_file_longer_than_any_string_is_imported(page, tmp_path):
    """Most of it is white space inside the messages, which is quick to read and takes no storage."""
    sample = json.loads(SAMPLE)
    first, *parts = json.dumps(sample, ensure_ascii=False).encode().split(b'"role"')
    path = tmp_path / "chats.json"
    try:
        with path.open("wb") as file:
            file.write(first)
            for part in parts:
                file.writelines([b" " * (2**29 // len(parts) + 1), b'"role"', part])
        pick(page, "Import", path)
        expect(page.locator(".toast")).to_contain_text("Imported 2 chats.")
    finally:
        path.unlink()
    assert export(page) == sample


@pytest.mark.slow
@pytest.mark.parametrize("on_show", [True, False])
def test_a_chat_deleted_in_one_tab_stays_deleted(page, server, on_show):
    server.say("</think>Slow", end=HANG)
    send(page, "Doomed")
    expect(said(page).last).to_have_text("Slow")
    if not on_show:
        open_chat(page, "New chat")
    draft(page).fill("Typed")
    other = page.context.new_page()
    other.goto(server.url)
    act(other, "Doomed", "Delete")
    button(other, "Delete chat").click()
    wait_until(lambda: server.engine.running == 0)
    expect(said(page)).to_have_count(0)
    expect(draft(page)).to_have_value("Typed")
    server.say("</think>Yes.")
    ask(page, "Next")
    expect(titles(other)).to_have_text(["Next"])


@pytest.mark.slow
def test_a_write_that_crosses_a_deletion_brings_nothing_back(page, server):
    server.say("</think>Slow", end=HANG)
    send(page, "Doomed")
    expect(titles(page)).to_have_text(["Doomed"])
    page.evaluate("""async () => {  // as another tab does, whose word of it has not arrived yet
        const database = await import("./static/database.js");
        await database.remove((await database.heads())[0].id);
        document.querySelector("#stop").click();
    }""")
    expect(page.locator(".toast")).to_contain_text("deleted in another tab")
    expect(titles(page)).to_have_count(0)


@pytest.mark.parametrize("promise", ["false", pytest.param("true", marks=pytest.mark.slow)])
def test_the_browser_is_asked_to_keep_the_chats(page, promise):
    page.evaluate(f"() => {{ navigator.storage.persist = async () => (window.asked = true, {promise}) }}")
    ask(page, "Keep me")
    expect(titles(page)).to_have_text(["Keep me"])
    assert page.evaluate("window.asked")
    expect(page.get_by_text("This browser may clear")).to_be_visible(visible=promise == "false")
