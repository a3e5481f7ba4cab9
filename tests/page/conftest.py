import asyncio
from collections import deque

import pytest

from candelabra.comm.messages import Heartbeat
from candelabra.runtime.metrics import Metrics
from candelabra.runtime.request import Output
from tests.api.fake import EOS, serve_agent
from tests.page.browser import chromium, tab


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def two_ranks(tmp_path_factory):
    with serve_agent(tmp_path_factory.mktemp("model"), devices=(0, 1)) as server:
        yield server


def serving(server):
    """Gives the scripted engine what the status view reads."""
    engine, ranks = server.engine, len(server.service.settings.devices)
    engine.reset()
    engine.heartbeats = [Heartbeat("serving", 1, 1, 0)] * ranks
    engine.silence, engine.restarts, engine.metrics = [0.0] * ranks, [], Metrics(server.service.settings)
    return server


@pytest.fixture
def server(two_ranks):
    return serving(two_ranks)


def dictation(server, monkeypatch):
    """Gives a function that adds text to the running reply, which waits for more until `end` is given."""
    tokens = deque()

    async def outputs(request):
        server.engine.requests.append(request)
        while True:
            while not tokens:
                await asyncio.sleep(0.005)
            token = tokens.popleft()
            yield Output(token=token, finish="stop" if token == EOS else None)

    monkeypatch.setattr(server.engine, "_outputs", outputs)
    return lambda text, end=False: tokens.extend(server.tokens(text) + [EOS] * end)


@pytest.fixture
def dictate(server, monkeypatch):
    return dictation(server, monkeypatch)


@pytest.fixture(scope="package")
def shared_tab(browser):
    with tab(browser) as page:
        yield page


@pytest.fixture
def fresh(browser):
    """For a test that changes the browser. A profile costs more time than most tests do."""
    with tab(browser) as page:
        yield page


@pytest.fixture
def blank(shared_tab, server):
    page = shared_tab
    yield page
    page.unroute_all()
    for other in page.context.pages[1:]:
        other.close()
    page.goto(f"{server.url}/version")
    page.evaluate("""() => new Promise((done) => {
        localStorage.clear();
        sessionStorage.clear();
        indexedDB.deleteDatabase("candelabra").onsuccess = () => done();
    })""")


@pytest.fixture
def page(blank, server):
    server.say("</think>Yes.")
    blank.goto(server.url)
    return blank
