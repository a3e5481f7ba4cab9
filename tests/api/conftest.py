from functools import partial

import httpx
import openai
import pytest

from tests.api.dialects import WAYS, Clients
from tests.api.fake import serve_agent, serve_fake, wait_until


@pytest.fixture(scope="package")
def running_server(tmp_path_factory):
    with serve_fake(tmp_path_factory.mktemp("model")) as server:
        yield server


@pytest.fixture(scope="package")
def running_agent(tmp_path_factory):
    with serve_agent(tmp_path_factory.mktemp("agent")) as server:
        yield server


def lend(server):
    server.engine.reset()
    yield server
    wait_until(lambda: server.engine.running == 0)  # no test may leave work in the engine


@pytest.fixture
def server(running_server):
    yield from lend(running_server)


@pytest.fixture
def agent(running_agent):
    yield from lend(running_agent)


@pytest.fixture(scope="package")
def clients(running_agent):
    with Clients(running_agent.url) as clients:
        yield clients


@pytest.fixture(params=WAYS, ids=str)
def way(request):
    return request.param


@pytest.fixture
def ask(agent, clients, way):
    """Sends a conversation to the agent: in each dialect, streamed and not."""
    return partial(clients.ask, way)


@pytest.fixture(scope="package")
def client(running_server):
    with openai.OpenAI(base_url=f"{running_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def http(running_server):
    with httpx.Client(base_url=running_server.url, trust_env=False, timeout=30) as http:
        yield http
