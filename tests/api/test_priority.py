"""What the scheduler is told of whose work a request is."""

import httpx
import pytest

from tests.api.fake import serve_agent

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
BODIES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hi"},
}


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    with (
        serve_agent(tmp_path_factory.mktemp("locked"), api_keys=("alice", "carol")) as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
    ):
        server.http = http
        yield server


def ask(server, path, key="alice", headers=None, **fields):
    server.say("Hm.</think>Yes.")
    server.engine.requests.clear()
    headers = {"x-api-key": key, **(headers or {})}
    return server.http.post(path, json=BODIES[path] | fields, headers=headers), list(server.engine.requests)


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("field", "header", "priority"), [(None, None, 0), (-3, None, -3), (None, "7", 7), (-3, "7", 7)]
)
def test_priority_comes_from_the_header_or_else_the_body(locked, path, field, header, priority):
    response, [request] = ask(locked, path, headers=header and {"X-Vllm-Priority": header}, priority=field)
    assert (response.status_code, request.priority) == (200, priority)


@pytest.mark.parametrize("given", [{"priority": "high"}, {"headers": {"X-Vllm-Priority": "1.5"}}])
def test_a_priority_that_is_no_integer_is_refused(locked, given):
    response, requests = ask(locked, "/v1/chat/completions", **given)
    assert response.status_code == 400 and "priority" in response.text and not requests


def test_choices_are_one_job_and_a_salt_makes_no_new_key(locked):
    _, [first, second] = ask(locked, "/v1/completions", n=2)
    _, [salted] = ask(locked, "/v1/completions", cache_salt="other")
    _, [carols] = ask(locked, "/v1/completions", key="carol")
    assert first.job == second.job != salted.job
    assert first.key == salted.key != carols.key
