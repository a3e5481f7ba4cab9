import pytest

from candelabra.comm.messages import Heartbeat
from candelabra.runtime.metrics import Metrics
from tests.api.fake import serve_agent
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
