"""A reply can be read, scrolled, selected, copied and stopped while it grows."""

import pytest
from playwright.sync_api import expect

from tests.api.fake import HANG, wait_until
from tests.page.browser import ask, button, change_settings, draft, export, said, send

SELECT = """(node, word) => {
    const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
    while (!walker.nextNode().data.includes(word));
    const text = walker.currentNode, start = text.data.indexOf(word);
    getSelection().setBaseAndExtent(text, start + word.length, text, start);
}"""
TOOL = '{"type": "function", "function": {"name": "write"}}'


def note_copies(page):
    page.evaluate("() => { window.copies = []; navigator.clipboard.writeText = async (t) => copies.push(t) }")


@pytest.mark.parametrize("kind", ["code", pytest.param("call", marks=pytest.mark.slow)])
def test_copy_works_while_the_block_grows_under_the_pointer(page, dictate, kind):
    note_copies(page)
    if kind == "call":
        change_settings(page, {"Tools": TOOL})
    send(page, "Write")
    opening = "```python\n" if kind == "code" else "<tool_call>\n<function=write>\n<parameter=text>\n"
    dictate("</think>" + "Text.\n\n" * 20 + opening + "a = 1")
    expect(page.locator("pre")).to_contain_text("a = 1")
    button(page, "Copy code").hover()
    page.mouse.down()
    dictate("\nb = 2" * 40 + "\nend")  # which would also scroll the button away
    expect(page.locator("pre")).to_contain_text("end")
    page.mouse.up()
    assert page.evaluate("copies") == [page.locator("pre").text_content()]
    dictate(" more")
    expect(page.locator("pre")).to_contain_text("more")
    expect(page.locator(".assistant > footer")).to_be_in_viewport()  # it follows the end again


def test_a_growing_block_keeps_its_sideways_scroll_and_its_selection(page, dictate):
    send(page, "Write")
    dictate("</think>")
    wide = "wide_" * 60
    blocks = [
        ("Some chosen words", ".block", " and **more** words"),
        (f"\n\n```python\n{wide} = chosen(", "pre", "1)\ndef more(): pass"),
        (f"\n```\n\n| {wide} |\n|-|\n| chosen |\n", ".table", "| more |\n"),
    ]
    for start, selector, rest in blocks:
        dictate(start)
        block = page.locator(f".content {selector}").last
        expect(block).to_contain_text("chosen")
        block.evaluate(SELECT, "chosen")
        scrolled = block.evaluate("node => (node.scrollLeft = 70, node.scrollLeft)")
        assert scrolled == (0 if selector == ".block" else 70)
        dictate(rest)
        expect(block).to_contain_text("more")
        assert page.evaluate("[String(getSelection()), getSelection().direction]") == ["chosen", "backward"]
        assert block.evaluate("node => node.scrollLeft") == scrolled
    expect(page.locator(".hljs-keyword")).to_have_text(["def", "pass"])


@pytest.mark.slow
def test_a_reply_that_grew_looks_like_one_that_came_whole(page):
    source = "# T\n8. a $x^2$\n9. - [x] b\n10. c\n\n| a |\n|-:|\n| `b` |\n\n$$\n\\frac{a}{b}\n$$\n```js\nlet a\n```\n[l](http://a.b)"
    compare = """async (source) => {
        const { librariesLoaded, markdownIn } = await import("./static/markdown.js");
        const nodes = [document.createElement("div"), document.createElement("div")];
        const grow = markdownIn(nodes[0]);
        grow("$x$\\n```js\\n```");
        await librariesLoaded();
        const differing = [];
        for (let end = 1; end <= source.length; end += 1) {
            grow(source.slice(0, end));
            markdownIn(nodes[1])(source.slice(0, end));
            if (!nodes[0].isEqualNode(nodes[1])) differing.push(nodes.map((node) => node.innerHTML));
        }
        return differing;
    }"""
    assert page.evaluate(compare, source) == []


def test_a_double_click_on_send_or_regenerate_starts_one_reply_and_stops_none(page, server):
    server.say("</think>Partial", end=HANG)
    draft(page).fill("Go")
    for count, name in enumerate(["Send", "Regenerate"], 1):
        button(page, name).hover()
        for click in 1, 2:
            page.mouse.down(click_count=click)
            page.mouse.up(click_count=click)
            expect(page.locator("[aria-busy=true] .content")).to_have_text("Partial")
        expect(button(page, "Stop")).to_be_visible()
        assert (len(server.engine.requests), server.engine.running) == (count, 1)
        button(page, "Stop").click()
        expect(page.locator(".note")).to_have_text("Stopped.")
        wait_until(lambda: server.engine.running == 0)


def test_escape_stops_the_reply_from_the_sidebar_once_it_has_nothing_else_to_undo(page, server):
    server.say("</think>Partial", end=HANG)
    search = page.get_by_label("Search chats")
    for place in search, page.locator("#chats a"):
        send(page, "Go")
        expect(page.locator("[aria-busy=true] .content")).to_have_text("Partial")
        search.fill("Go")
        search.press("Escape")
        expect(search).to_be_empty()
        expect(button(page, "Stop")).to_be_visible()
        place.press("Escape")
        expect(page.locator(".note").last).to_have_text("Stopped.")


def test_the_rate_is_by_the_servers_clock(page, server):
    """The scripted reply reaches the browser in one burst."""
    server.say("one two</think>" + "word " * 8)
    tokens = server.engine.script

    def script(request):
        seq, timing = server.engine.sequences[-1]
        seq.tokens.extend(tokens)
        timing.first, timing.last = 100, 100 + (len(tokens) - 1) / rate
        return tokens

    server.engine.script, rate = script, 20
    ask(page, "Go")
    expect(page.locator(".stats li").first).to_have_text("20.0 tokens/s")
    stats = export(page)["conversations"][0]["messages"][1]["stats"]
    assert stats["decode_seconds"] == (len(tokens) - 1) / 20 and 0 < stats["reasoning_seconds"] < 0.3

    rate = 11_000
    ask(page, "Again")
    expect(said(page)).to_have_count(4)
    expect(page.locator(".stats").last.locator("li").first).to_have_text(f"{len(tokens)} tokens")
