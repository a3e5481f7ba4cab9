"""Chatting, through the real app over a scripted engine."""

import io
import re
from base64 import b64decode

import httpx
from PIL import Image
from playwright.sync_api import expect

from tests.api.fake import FAIL, HANG, serve_agent, wait_until
from tests.page.browser import (
    ask,
    button,
    change_settings,
    data_url,
    draft,
    hand_over,
    pick,
    picture,
    said,
    send,
    tab,
)
from tests.page.conftest import serving

MARKDOWN = r"""# Title
**Bold**, $x_1^2$ and \(y\), but $5 and $6, and `$a$`.

| a | b |
|---|--:|
| 1<br>2 | 3 |

$$
- \frac{a}{b}
$$

3. [link](https://example.com/a?b=1&c=2)

```python
if a < b and "$c$":
	pass
```"""

HOSTILE = [
    "<script>window.hit = 1</script>",
    '<img src="/leak" onerror="window.hit = 1">',
    '<svg onload="window.hit = 1"><style>body { display: none }</style></svg>',
    '<iframe src="/leak"></iframe><form action="/leak"><input id="draft"></form>',
    '<meta http-equiv="refresh" content="0; /leak"><!-- comment -->',
]


def test_markdown_becomes_a_document_whose_code_can_be_copied(blank, server):
    page = blank
    server.say(f"Let me *see*.</think>{MARKDOWN}")
    page.goto(server.url.replace("127.0.0.1", "lan.internal"))  # where the clipboard's API is missing
    ask(page, "Show me")
    assert not page.evaluate("isSecureContext")
    content = page.locator(".content")
    expect(content.locator("h1, strong, td[align=right]")).to_have_text(["Title", "Bold", "3"])
    expect(content.locator("annotation")).to_have_text(["x_1^2", "y", r"- \frac{a}{b}"])
    expect(content).to_contain_text("but $5 and $6, and $a$.")
    expect(content.locator("td br")).to_have_count(1)
    expect(content.locator("ol[start='3'] a")).to_have_attribute("href", "https://example.com/a?b=1&c=2")
    expect(content.locator(".hljs-keyword")).to_have_text(["if", "and", "pass"])

    expect(page.locator(".reasoning")).to_be_hidden()
    page.get_by_text("Thought").click()
    expect(page.locator(".reasoning em")).to_have_text("see")

    for name, text in ("Copy code", 'if a < b and "$c$":\n\tpass'), ("Copy reply", MARKDOWN):
        button(page, name).click()
        expect(button(page, name)).to_have_attribute("data-icon", "check")
        draft(page).clear()
        draft(page).press("Control+V")
        expect(draft(page)).to_have_value(text)


def test_hostile_markup_stays_text_and_loads_nothing(page, server):
    markup, asked = "\n\n".join(HOSTILE), []
    page.on("request", lambda request: asked.append(request.url))
    links = [
        "[a](javascript:window.hit=1)",
        "[b](data:text/html,x)",
        "[c](/leak)",
        f'![d"><img src=/leak>]({server.url}/leak)',
        r"$\href{javascript:window.hit=1}{e} \includegraphics{/leak}$",
        '\n\n```"><img/src=/leak>\n<img src=/leak>\n```',
    ]
    server.say(f"{markup}</think>{markup}\n\n{'w' * 200} {' '.join(links)}")
    ask(page, markup)
    page.get_by_text("Thought").click()
    expect(page.locator(".math code")).to_have_text(links[4])
    for line in HOSTILE:
        for place in ".bubble", ".reasoning", ".content":
            expect(page.locator(place)).to_contain_text(line)
    expect(page.locator("#title")).to_contain_text(HOSTILE[0])
    expect(page.locator("#messages, #chats").locator("script, img, style, iframe, form, meta")).to_have_count(
        0
    )
    expect(page.locator("#messages a[href]")).to_have_text(['Image: d"><img src=/leak>'])
    assert page.evaluate("window.hit") is None
    assert not [url for url in asked if "leak" in url]
    assert page.locator("#transcript").evaluate("node => node.scrollWidth === node.clientWidth")


def test_edits_and_new_tries_keep_what_they_replace(page, server):
    ask(page, "First")
    server.say("</think>Partial", end=HANG)
    button(page, "Regenerate").click()
    expect(said(page)).to_have_text(["First", "Partial"])
    button(page, "Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped.")
    wait_until(lambda: server.engine.running == 0)

    server.say("</think>Half", end=FAIL)
    ask(page, "Second")
    expect(page.locator(".note.error")).to_contain_text("not finite")
    assert "Partial" in server.prompt() and "Yes." not in server.prompt()

    server.say("</think>Other")
    button(page, "Edit").first.click()
    page.get_by_label("Edited text").fill("Changed")
    button(page, "Resend").click()
    expect(said(page)).to_have_text(["Changed", "Other"])
    assert "First" not in server.prompt()

    button(page, "Previous version").click()
    expect(said(page)).to_have_text(["First", "Partial", "Second", "Half"])
    button(page.locator(".assistant"), "Previous version").click()
    expect(said(page)).to_have_text(["First", "Yes."])


def test_settings_reach_the_engine_and_tools_get_their_results(page, server):
    numbers = {
        "Temperature": "0",
        "Top-k": "7",
        "Top-p": "0.5",
        "Presence penalty": "1.5",
        "Token limit": "99",
    }
    tools = '[{"type": "function", "function": {"name": "get_weather"}}]'
    change_settings(page, numbers | {"System prompt": "Be brief.", "Tools": tools})
    page.get_by_role("combobox", name="Thinking").select_option("off")
    page.reload()
    server.say(
        "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
    )
    ask(page, "Weather?")
    request = server.engine.requests[-1]
    sampling = request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0, 7, 0.5)
    assert (sampling.presence_penalty, request.max_tokens) == (1.5, 99)
    assert "system\nBe brief." in server.prompt() and server.prompt().endswith("</think>\n\n")
    expect(page.locator(".calls .code")).to_have_text('get_weather{"city": "Oslo"}')

    server.say("Snow.")
    page.get_by_label("Result of get_weather").fill("snow, -4")
    button(page, "Return results").click()
    expect(said(page).last).to_have_text("Snow.")
    assert re.search(r"Oslo\n</parameter>.*tool\nsnow, -4", server.prompt(), re.S)


def test_images_come_three_ways_and_a_refusal_keeps_the_draft(page):
    small, large = picture(kind="webp"), picture((4096, 2048), "jpeg")
    pick(page, "Attach files", [large, {"name": "a.png", "mimeType": "image/png", "buffer": b"broken"}])
    expect(page.locator("#refusal")).to_contain_text("a.png is not an image")
    for way in "paste", "drop":
        hand_over(page, way, [small])
    expect(page.locator(".attachment")).to_have_count(3)

    with page.expect_response("**/v1/chat/completions") as answer:
        send(page, "What is this?")
    shrunk, pasted, dropped, text = answer.value.request.post_data_json["messages"][0]["content"]
    assert pasted == dropped == {"type": "image_url", "image_url": {"url": data_url(small)}}
    assert Image.open(io.BytesIO(b64decode(shrunk["image_url"]["url"].split(",")[1]))).size == (2896, 1448)
    assert text == {"type": "text", "text": "What is this?"}
    expect(page.locator("#refusal")).to_have_text(answer.value.json()["error"]["message"])  # a text model
    expect(said(page)).to_have_count(0)

    for _ in range(3):
        button(page, "Remove image").first.click()
    button(page, "Send").click()
    expect(said(page)).to_have_text(["What is this?", "Yes."])


def test_the_keyboard_is_enough(page, server):
    keys = page.keyboard
    server.say("</think>Partial", end=HANG)
    expect(page.locator("body")).to_have_attribute("data-state", "ready")
    for key in "a", "Shift+Enter", "b", "Enter":
        keys.press(key)
    expect(said(page)).to_have_text(["a\nb", "Partial"])
    keys.press("Escape")
    expect(page.locator(".note")).to_have_text("Stopped.")

    server.say("</think>Whole")
    for _ in range(3):
        keys.press("Shift+Tab")
    expect(button(page, "Edit")).to_be_focused()
    for key in "Enter", "c", "Enter":
        keys.press(key)
    expect(said(page)).to_have_text(["a\nbc", "Whole"])
    expect(draft(page)).to_be_focused()

    keys.press("Control+Shift+O")
    expect(said(page)).to_have_count(0)
    keys.press("Control+K")
    keys.type("whole")
    expect(page.locator(".excerpt")).to_contain_text("Whole")
    keys.press("Tab")
    keys.press("Enter")
    expect(said(page)).to_have_text(["a\nbc", "Whole"])


def test_a_phone_asks_for_the_key_and_remembers_it(browser, tmp_path):
    phone = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
    with serve_agent(tmp_path, api_keys=("sécret",)) as server, tab(browser, **phone) as page:
        serving(server).say("</think>Welcome")
        assert httpx.get(f"{server.url}/ui/status").status_code == 401
        page.goto(server.url)
        draft(page).fill("Hello")
        for note, key in ("needs an API key", "wrong"), ("refused", "sécret"):
            expect(page.locator("#key-note")).to_contain_text(note)
            expect(button(page, "Send")).to_be_disabled()
            page.locator("#key-form input").fill(key)
            button(page, "Unlock").tap()
        page.reload()
        button(page, "Send").tap()
        expect(said(page)).to_have_text(["Hello", "Welcome"])

        button(page, "Sidebar").tap()
        page.get_by_role("link", name="Status", exact=True).tap()
        expect(page.locator("#sidebar")).to_be_hidden()
        expect(page.locator("#plots canvas")).to_have_count(4)
        assert page.locator("#status").evaluate("node => node.scrollWidth") == 360
