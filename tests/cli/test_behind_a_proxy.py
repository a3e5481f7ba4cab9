"""The real command as a proxy calls it: on a Unix socket, under a prefix, and with the chat page."""

import re

import httpx
import pytest

from candelabra import system
from testkit.server.process import serve

pytestmark = pytest.mark.slow
BODY = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def http(small_qwen):
    path = system.make_private_directory() / "a.sock"
    flags = "--uds", path, "--root-path", "/llm", "--ui-server", "--allowed-origins", "https://llm.example"
    with (
        serve(small_qwen.folder, *flags),
        httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), base_url="http://localhost") as client,
    ):
        yield client
    path.parent.rmdir()


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_the_api_and_the_page_answer_with_the_prefix_and_without(http, prefix):
    assert http.post(f"{prefix}/v1/completions", json=BODY).status_code == 200
    page = http.get(prefix, follow_redirects=True)
    assert page.url.path == f"{prefix}/"
    links = re.findall(r'(?:src|href)="([^"#]+)"', page.text)
    assert links
    for url in map(page.url.join, [*links, "ui/status", "v1/models"]):
        assert url.path.startswith(f"{prefix}/") and http.get(url).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://localhost:8080", "host": "localhost:8080"}, 200),
        ({"origin": "https://chat.example", "host": "upstream", "sec-fetch-site": "same-origin"}, 200),
        ({"origin": "https://llm.example", "host": "llm.example"}, 200),
        ({"origin": "https://stranger.example", "sec-fetch-site": "cross-site"}, 403),
        ({"origin": "http://stranger.example", "host": "stranger.example"}, 403),
    ],
)
def test_only_our_own_page_may_call(http, headers, status):
    assert http.post("/llm/v1/completions", json=BODY, headers=headers).status_code == status
