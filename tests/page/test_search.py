"""A search finds words however they are accented and wherever they stand, and shows the place."""

import pytest
from playwright.sync_api import expect

from tests.page.browser import ask, bring, button, export, file_of, open_chat, said, titles, tree

FILLER = "Nothing to see here.\n\n" * 60

# The marked texts, and whether the first of them is what the reader sees at its place on the screen.
MARKED = """() => {
    const ranges = [...CSS.highlights.get("found") ?? []];
    if (!ranges.length) return null;
    const { x, y, height } = ranges[0].getBoundingClientRect();
    const isInSight = document.elementFromPoint(x + 1, y + height / 2)?.contains(ranges[0].startContainer);
    return [ranges.map(String), isInSight];
}"""


def search(page, query):
    page.get_by_label("Search chats").fill(query)


def test_case_accents_and_ligatures_do_not_matter(page):
    texts = ["Crème brûlée", "cre\u0300me", "Straße in Tromsø", "İSTANBUL ﬁle", "ΟΔΌΣ don’t", "कुल"]
    bring(
        page, file_of(*(tree(f"#{i}", ("q", None, {"content": t})) for i, t in enumerate(texts))), "Imported"
    )
    queries = {
        "creme": [0, 1],
        "CRÈME brulee": [0],
        "tromso strasse": [2],
        "istanbul file": [3],
        "οδος don't": [4],
        "#2 in": [2],
        "कल": [],  # another word: this mark is no accent
    }
    found = """async (queries) => {
        const { searchChats } = await import("./static/search.js");
        const heads = await (await import("./static/library.js")).list();
        const matches = await Promise.all(queries.map((query) => searchChats(heads, query)));
        return matches.map((some) => heads.filter((_, i) => some[i]).map(({ title }) => Number(title[1])));
    }"""
    assert page.evaluate(found, list(queries)) == list(queries.values())
    search(page, "brulee")
    expect(page.locator(".excerpt")).to_have_text(["Crème brûlée"])


@pytest.mark.slow
def test_typing_reads_each_chat_once_and_again_only_if_it_changes(page, server):
    chats = [tree(f"#{i}", ("q", None, {"content": f"word{i:02}"})) for i in range(30)]
    bring(page, file_of(*chats), "Imported")
    other = page.context.new_page()
    other.goto(server.url)
    page.evaluate("""() => {
        const getAll = IDBObjectStore.prototype.getAll;
        window.reads = 0;
        IDBObjectStore.prototype.getAll = function (keys) {
            window.reads += this.name === "messages";
            return getAll.call(this, keys);
        };
    }""")
    for query, count in ("word0", 10), ("word07", 1), ("word", 30), ("yes", 0):
        search(page, query)
        expect(titles(page)).to_have_count(count)
    assert page.evaluate("reads") == 30

    ask(other, "There")
    expect(titles(page)).to_have_text(["There"])
    ask(page, "Here")
    expect(titles(page)).to_have_text(["Here", "There"])
    assert page.evaluate("reads") < 60


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": f"{FILLER}ßßß **Crè**me\n\n{FILLER}"},
        *(
            pytest.param(fields, marks=pytest.mark.slow)
            for fields in [
                {"content": f"{FILLER}```python\nx = {'1 + ' * 200}'Crème'\n```\n{FILLER}"},
                {"tool_calls": [{"id": "1", "name": "cook", "arguments": '{"dish": "Crème"}'}]},
                {"role": "user", "text_files": [{"name": "a.txt", "text": f"{FILLER}{'ﬁ 🕯' * 300}Crème"}]},
            ]
        ),
    ],
    ids=["reasoning", "code", "call", "file"],
)
def test_a_hit_opens_its_version_and_shows_the_place(page, fields):
    messages = ("q1", None), ("old", "q1", fields), ("q2", "old", {"content": FILLER}), ("new", "q1")
    bring(page, file_of(tree("Dessert", *messages)), "Imported")
    open_chat(page, "Dessert")
    search(page, "me" if "reasoning" in fields else "creme")  # a search reads the source, with its markup
    expect(page.locator(".excerpt")).to_contain_text("Crè")
    open_chat(page, "Dessert")
    marked = "me" if "reasoning" in fields else "Crème"
    assert page.wait_for_function(MARKED).json_value() == [[marked], True]
    expect(page.locator(".versions:visible")).to_have_text("1/2")


def test_a_hit_stays_on_the_version_on_show_and_does_not_outlast_a_reload(page):
    messages = ("q1", None), ("red apple", "q1"), ("green apple", "q1")
    bring(page, file_of(tree("Fruit", *messages)), "Imported")
    search(page, "apple")
    expect(page.locator(".excerpt")).to_have_text("green apple")
    open_chat(page, "Fruit")
    assert page.wait_for_function(MARKED).json_value() == [["apple"], True]
    assert "current" not in export(page)["conversations"][0]
    button(page.locator(".assistant"), "Previous version").click()
    expect(page.locator(".excerpt")).to_have_text("red apple")
    page.reload()
    expect(said(page)).to_have_text(["q1", "red apple"])
