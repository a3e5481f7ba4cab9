import httpx
import openai
import pytest

from tests.api.fake import serve_fake, wait_until


@pytest.fixture(scope="package")
def running_server(tmp_path_factory):
    with serve_fake(tmp_path_factory.mktemp("model")) as server:
        yield server


@pytest.fixture
def server(running_server):
    running_server.engine.reset()
    yield running_server
    wait_until(lambda: running_server.engine.running == 0)  # no test may leave work in the engine


@pytest.fixture(scope="package")
def client(running_server):
    with openai.OpenAI(base_url=f"{running_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def http(running_server):
    with httpx.Client(base_url=running_server.url, trust_env=False, timeout=30) as http:
        yield http
