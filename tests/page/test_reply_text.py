"""No character of a reply is lost on the screen, markup apart, and Copy gives a block's own bytes."""

import random

from playwright.sync_api import expect

from tests.page.browser import ask
from tests.page.replies import LITERALS, WHOLE_LINES, Piece, reply

# Shows each source as the page shows a reply, at a phone's width, and reads it back.
READ_BACK = """async (sources) => {
    const { markdownIn } = await import("./static/markdown.js");
    await import("./static/vendor/katex.js");
    let copied;
    navigator.clipboard.writeText = async (text) => copied.push(text);
    const node = document.createElement("div");
    node.className = "content prose";
    node.style.width = "320px";
    document.querySelector("#transcript").append(node);
    const show = markdownIn(node), range = document.createRange();

    // The text that is within the reader's reach: none that is cut off at the start, or past a closed end.
    function visible(part) {
        if (part.matches?.(".katex")) return part.querySelector("annotation").textContent;
        if (part.nodeType !== Node.TEXT_NODE) return [...part.childNodes].map(visible).join("");
        range.selectNode(part);
        const { left, right, width } = range.getBoundingClientRect(), frame = node.getBoundingClientRect();
        const scrolls = getComputedStyle(node).overflowX === "auto" || part.parentNode.closest("pre, .table");
        const rightToLeft = part.parentNode.closest(".block").matches(":dir(rtl)");
        const startCut = rightToLeft ? right > frame.right + 1 : left < frame.left - 1;
        const endCut = !scrolls && (right > frame.right + 1 || left < frame.left - 1);
        return width && !endCut && (!startCut || part.parentNode.closest(".table, pre")) ? part.data : "";
    }

    const results = [];
    for (const source of sources) {
        show(source.slice(0, source.length / 2)); // as a stream does
        show(source);
        await new Promise((done) => setTimeout(done)); // formulas are typeset meanwhile
        copied = [];
        for (const button of node.querySelectorAll(".code button")) button.click();
        results.push({ shown: visible(node), codes: copied });
    }
    return results;
}"""


def check(page, pieces):
    results = page.evaluate(READ_BACK, [piece.source for piece in pieces])
    wrong = [
        (piece, result)
        for piece, result in zip(pieces, results, strict=True)
        if "".join(result["shown"].split()) != "".join(piece.shown.split()) or result["codes"] != piece.codes
    ]
    assert not wrong, f"{len(wrong)} differ; the shortest: {min(wrong, key=lambda pair: len(pair[0].source))}"


def test_random_replies_are_shown_and_copied_whole(page):
    check(page, [reply(random.Random(seed)) for seed in range(80)])


def test_text_that_only_looks_like_markup_is_shown_as_it_is(page):
    makefile = "all:\n\tcc a.c"
    deep = "> " * 200 + "deep"
    check(
        page,
        [
            *(Piece(text, text) for text in LITERALS + WHOLE_LINES),
            *(Piece(text, text) for text in ["\\[\na\n+ b\n- c", "$$\na\n- b"]),  # cut off
            Piece("- Cafe: $$\n- Bar: $$", "Cafe: $$ Bar: $$"),
            Piece("$$\n\na\n- b\n\n$$", "a - b"),
            Piece("1. So: $$\na\n- b\n$$ and $$\nc\n- d\n$$.", "1. So: a - b and c - d."),
            Piece("$x = 5% + y$", r"x = 5\% + y"),
            Piece("| a | b |\n|-|-|\n| `c\\|d` | e\\|f |\n| g` | `h |", "a b c|d e|f g` `h"),
            Piece("[](https://example.com/)", "https://example.com/"),
            Piece("- [x] done\n- [ ] open", "done open"),
            Piece("- Run\n  ```\n  all:\n\tcc a.c\n  ```", f"Run {makefile}", [makefile]),
            Piece("- Run\n\t```\n\tall:\n\t\tcc a.c\n\t```", f"Run {makefile}", [makefile]),
            Piece("1. Run\n   ```\nall:\n\tcc a.c\n   ```\n2. End", f"1. Run {makefile} 2. End", [makefile]),
            Piece(deep, deep, [deep]),
        ],
    )


def test_a_streamed_reply_is_whole_and_a_wide_formula_can_be_reached(page, server):
    server.say("</think>86400.\n\n5~10 or 20~30\n\n$\\frac{" + "a + " * 60 + "b}{2}$")
    ask(page, "How many?")
    content = page.locator(".content")
    expect(content.locator(".block")).to_contain_text(["86400.", "5~10 or 20~30"])
    expect(content.locator(".katex")).to_be_visible()
    assert content.evaluate("node => (node.scrollLeft = 50, node.scrollLeft)") == 50
