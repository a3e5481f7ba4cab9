"""What a stranger's web page, or a stranger's chat template, cannot do."""

import asyncio

import httpx
import pytest

from candelabra.api.app import create_app
from candelabra.api.http import access
from candelabra.api.prompt import template
from candelabra.api.prompt.template import ChatTemplate
from candelabra.api.prompt.template_adapter import TemplateAdapter
from candelabra.api.reply.format import choose_format
from candelabra.api.service import Service
from candelabra.errors import CandelabraError, RequestError
from candelabra.settings import Settings
from tests.api.dialects import HELLO
from tests.api.fake import FakeEngine

STRANGER = "http://stranger.example:8000"


@pytest.fixture(autouse=True)
def machine_name(monkeypatch):
    monkeypatch.setattr("socket.getfqdn", lambda: "gpu.corp.example")
    access.machine_names.cache_clear()


def answer(headers, **settings):
    """With no socket: the names are only words in headers."""

    async def get():
        app = create_app(Service(Settings(model="unread", **settings), FakeEngine()))
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://127.0.0.1:8000"
        ) as http:
            return await http.get("/v1/models", headers=headers)

    return asyncio.run(get())


@pytest.mark.parametrize(
    "host",
    [
        "localhost:9000",
        "LOCALHOST.",
        "[::1]:8000",
        "127.0.0.1",
        "host.docker.internal:8000",
        "llm",
        "a.localhost",
        "gpu.lan:8000",
        "gpu.local",
        "gpu.home.arpa",
        "GPU.corp.example:8000",
    ],
)
@pytest.mark.parametrize("bound_to", ["127.0.0.1", "0.0.0.0"])
def test_the_names_of_this_machine_work_on_any_port(host, bound_to):
    assert answer({"host": host}, host=bound_to).status_code == 200
    assert answer({"host": host, "origin": f"http://{host}"}, host=bound_to).status_code == 200


@pytest.mark.parametrize(
    "name",
    ["stranger.example", "localhost.example", "127.0.0.1.example", "a.example.", "gpu.example", "a.plan"],
)
@pytest.mark.parametrize("bound_to", ["127.0.0.1", "localhost", "0.0.0.0"])
def test_a_name_that_was_pointed_at_this_machine_is_refused(name, bound_to):
    headers = {"host": f"{name}:8000", "origin": f"http://{name}:8000", "sec-fetch-site": "same-origin"}
    refusal = answer(headers, host=bound_to)
    assert refusal.status_code == 403 and f"--allowed-origins http://{name}:8000" in refusal.text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"user-agent": "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"}, 403),
        ({"user-agent": "Mozilla/5.0 (Macintosh) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0"}, 403),
        ({"user-agent": "disguised", "origin": STRANGER}, 403),
        ({"user-agent": "disguised", "sec-fetch-site": "same-origin"}, 403),
        ({"user-agent": "curl/8.5.0"}, 200),
        ({"user-agent": "node", "sec-fetch-mode": "cors"}, 200),
        ({"user-agent": "Mozilla/5.0 (Windows NT 10.0; en-US) PowerShell/7.4.0"}, 200),
    ],
)
def test_on_an_open_address_only_browsers_need_a_local_name(headers, status):
    assert answer({"host": "stranger.example:8000"} | headers, host="0.0.0.0").status_code == status


@pytest.mark.parametrize(
    "settings",
    [
        {"api_keys": ("key",)},
        {"allowed_origins": (STRANGER,)},
        {"allowed_origins": ("*",)},
    ],
)
def test_a_public_name_works_once_the_server_is_told(settings):
    assert (
        answer(
            {"host": "stranger.example", "x-api-key": "key", "sec-fetch-site": "none"}, **settings
        ).status_code
        == 200
    )


@pytest.mark.parametrize("origin", [STRANGER, "null", "http://127.0.0.1:3000"])
def test_a_form_on_another_page_cannot_post(server, http, origin):
    headers = {"origin": origin, "content-type": "text/plain", "sec-fetch-site": "cross-site"}
    refusal = http.post("/v1/completions", content='{"prompt": "a"}', headers=headers)
    assert refusal.status_code == 403 and f"--allowed-origins {origin}" in refusal.json()["error"]["message"]
    assert not server.engine.requests
    assert answer(headers, host="0.0.0.0").status_code == 403
    assert answer(headers, allowed_origins=(origin,)).headers["access-control-allow-origin"] == origin


def test_the_page_works_behind_a_proxy_that_rewrites_the_host():
    assert answer({"origin": STRANGER, "sec-fetch-site": "same-origin"}).status_code == 200


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception.__globals__.json }}",
        "{{ (messages | attr('__class__')).__mro__ }}",
        "{{ '{0.__class__.__mro__}'.format(messages) }}",
        "{% include 'config.json' %}",
        "{{ range(10**9) | list }}",
        "{{ 'a' * 10**12 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    ],
)
def test_a_template_reaches_nothing_and_builds_nothing_huge(source):
    with pytest.raises(RequestError, match="template refused"):
        ChatTemplate(source, "a test", {}).render(HELLO, {}, True)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) if not b %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
    ],
)
def test_a_template_that_never_ends_is_stopped_at_the_start(source, monkeypatch):
    monkeypatch.setattr(template, "RENDER_SECONDS", 0.02)
    with pytest.raises(CandelabraError, match="was stopped"):
        TemplateAdapter(ChatTemplate(source, "a test", {}), choose_format(source, None))
