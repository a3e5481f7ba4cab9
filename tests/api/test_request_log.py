"""Each request's id, its line in the log, and its place in the metrics."""

import json
import logging
import re
import socket
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from candelabra.api.http import limits
from candelabra.logs import JsonFormatter, TextFormatter
from candelabra.runtime.metrics import Metrics
from tests.api.dialects import FAILURE, HELLO, PATHS, Clients, body_for
from tests.api.fake import CRASH, FAIL, HANG, serve_agent, wait_until

KEY, OTHER_KEY, PRIVATE = "sk-of-alice", "sk-of-another", "my-private-words"
ORIGIN = "http://localhost:3000"
MANUAL = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    settings = {"api_keys": (KEY, OTHER_KEY), "key_names": ("alice", ""), "allowed_origins": (ORIGIN,)}
    with (
        serve_agent(
            tmp_path_factory.mktemp("locked"), unlogged_paths=("/tokenizer_info",), **settings
        ) as server,
        Clients(server.url, KEY) as server.clients,
        httpx.Client(base_url=server.url, headers={"x-api-key": KEY}, trust_env=False) as server.http,
    ):
        yield server


@pytest.fixture
def locked(running):
    running.engine.reset()
    return running


@pytest.fixture
def lines(caplog):
    """Waits for so many lines, and gives them as a collector reads them. It also checks them all."""
    caplog.set_level(logging.INFO, "candelabra")

    def lines(count=1):
        wait_until(lambda: len(caplog.records) >= count)
        entries = [json.loads(JsonFormatter().format(record)) for record in caplog.records]
        text = "\n".join(map(TextFormatter().format, caplog.records))
        assert len(entries) == count and not re.search(f"sk-of|{PRIVATE}|'a private detail'", text), text
        for entry in entries:
            assert f"| {entry['message']} | {entry['level']} |" in MANUAL
            assert all(f"`{name}`" in MANUAL for name in entry)
        caplog.clear()
        return entries

    return lines


def has(line, **fields):
    return {name: line.get(name) for name in fields} == fields


def test_a_request_that_is_served_has_its_figures(locked, lines, way):
    locked.say(f"</think>{PRIVATE}")
    prompt, cached, reply = locked.clients.ask(way, [{"role": "user", "content": PRIVATE}]).usage
    [line] = lines()
    assert has(
        line, message="request served", key="alice", route=PATHS[way.dialect], status=200, finish="stop"
    )
    assert has(line, prompt_tokens=prompt, cached_tokens=cached, completion_tokens=reply)


def test_the_times_are_those_of_the_engine(locked, lines):
    def script(request):
        seq, timing = locked.engine.sequences[-1]
        seq.tokens += [100] * 11
        timing.scheduled, timing.first, timing.last = (timing.arrived + after for after in (200, 300, 302))
        return [100] * 11

    locked.engine.script = script
    locked.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 11})
    [line] = lines()
    assert has(line, queue_seconds=200, tokens_per_second=5) and 300 <= line["first_token_seconds"] < 400


def test_each_refusal_has_its_line(locked, lines, monkeypatch):
    http, chat = locked.http, PATHS["chat"]
    http.post(f"{chat}?key={KEY}", headers={"x-api-key": "sk-of-nobody"})
    assert has(*lines(), message="request refused", key=None, route=chat, status=401, error="invalid_api_key")
    http.post(
        chat, json=body_for("chat", [{"role": PRIVATE, "content": "a"}]), headers={"x-api-key": OTHER_KEY}
    )
    assert has(*lines(), key="key-2", status=400, param="messages", prompt_tokens=None)
    http.get(f"/v1/responses/{PRIVATE}")
    assert has(*lines(), route="/v1/responses/{id}", status=404)
    http.options(chat, headers={"origin": "http://localhost:1", "access-control-request-method": "POST"})
    assert has(*lines(), status=400, route=chat, origin="http://localhost:1")
    for limit in limits.QUEUE, limits.REQUESTS, limits.BODY:
        with monkeypatch.context() as patch:
            patch.setattr(limit, "most", 0)
            http.post(chat, json=body_for("chat"))
        assert has(*lines(), message="request refused", status=limit.status, limit=limit.what)


def test_a_background_response_without_room_is_a_refusal(locked, lines, monkeypatch):
    monkeypatch.setattr("candelabra.api.backlog.MAX_RESPONSES", 0)
    locked.http.post(PATHS["responses"], json=body_for("responses", background=True))
    assert has(*lines(), message="request refused", status=429, param="background")


def test_a_strangers_page_is_named(http, lines):
    http.post("/v1/completions", headers={"origin": "http://localhost:1"})
    assert has(*lines(), status=403, error="forbidden", origin="http://localhost:1")


def test_a_404_names_its_path_but_the_log_shows_no_key(locked, lines):
    assert "POST /v2/messages" in locked.http.post("/v2/messages").json()["error"]["message"]
    assert has(*lines(), route=None, path="/v2/messages", status=404, error="not_found")
    locked.http.get(f"/{KEY}/a%0Ab{'c' * 500}?q={PRIVATE}", headers={"x-request-id": OTHER_KEY})
    assert has(*lines(), id="[key]", path=f"/[key]/a\nb{'c' * 190}")


@pytest.mark.parametrize("end", [FAIL, CRASH])
def test_a_failure_is_logged_even_after_a_200(locked, lines, way, end):
    locked.say("Well", end=end)
    with pytest.raises(FAILURE):
        locked.clients.ask(way, HELLO)
    [line] = lines()
    assert has(line, message="request failed", status=200 if way.stream else 500, completion_tokens=1)
    assert ("in _outputs" in line.get("traceback", "")) == (end == CRASH)


def test_a_client_that_leaves_has_one_line(locked, lines, way):
    locked.engine.script = [100, HANG]
    body = json.dumps(body_for(way.dialect, stream=way.stream))
    with socket.create_connection(("127.0.0.1", httpx.URL(locked.url).port)) as connection:
        head = (
            f"POST {PATHS[way.dialect]} HTTP/1.1\r\nX-Api-Key: {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        connection.sendall((head + body).encode())
        wait_until(lambda: locked.engine.running)
    assert has(*lines(), message="the client left", status=200 if way.stream else 499, finish="abort")


def test_a_background_response_is_logged_when_it_ends(locked, lines):
    locked.engine.script = [100, 100, HANG]
    created = locked.http.post(PATHS["responses"], json=body_for("responses", background=True))
    locked.http.get("/v1/models")
    assert has(*lines(), route="/v1/models")
    locked.http.post(f"/v1/responses/{created.json()['id']}/cancel")
    [line] = [line for line in lines(2) if line["id"] == created.headers["x-request-id"]]
    assert has(line, route=PATHS["responses"], status=200, completion_tokens=2, finish="abort")


def test_polling_leaves_no_line_unless_it_is_refused(locked, lines):
    for locked.engine.failure in None, "the ranks are gone":
        for path in "/health", "/ping", "/load", "/metrics", "/", "/static/main.js", "/tokenizer_info":
            locked.http.get(path)
    locked.http.get("/ui/status", headers={"x-api-key": ""})
    assert has(*lines(), route="/ui/status", status=401)


def test_an_id_is_taken_and_returned_where_each_sdk_looks(locked, lines):
    given = {"extra_headers": {"X-Request-Id": "trace-1"}, "model": "", "messages": HELLO}
    completion = locked.clients.openai.chat.completions.create(**given)
    message = locked.clients.anthropic.messages.create(max_tokens=9, **given)
    assert completion._request_id == message._request_id == "trace-1" and completion.id == "chatcmpl-trace-1"
    assert [line["id"] for line in lines(2)] == ["trace-1"] * 2


@pytest.mark.parametrize("offered", [b"", b"a status=200", b"a" * 201, b"\xe9"])
def test_a_request_without_a_usable_id_gets_one(locked, lines, offered):
    locked.engine.script = [CRASH]
    headers = {"x-request-id": offered, "origin": ORIGIN}
    refusal = locked.http.get("/v1/models", headers=headers | {"x-api-key": ""})
    failure = locked.http.post(PATHS["chat"], headers=headers, json=body_for("chat"))
    ids = [response.headers["x-request-id"] for response in (refusal, failure)]
    assert ids == [line["id"] for line in lines(2)] and ids[0] != ids[1] and len(ids[0]) == 32
    assert refusal.headers["access-control-expose-headers"] == "x-request-id, request-id"


def scrape(server):
    return list(text_string_to_metric_families(server.http.get("/metrics").text))


def test_statuses_are_counted_under_labels_that_no_client_chooses(locked):
    def counts():
        [family] = [family for family in scrape(locked) if family.name == "http_requests"]
        names = "handler", "method", "status", "code"
        return {tuple(map(sample.labels.get, names)): sample.value for sample in family.samples}

    before = counts()
    for number in range(3):
        locked.http.request("PURGE", f"/nothing/{number}")
        locked.http.get(f"/v1/responses/{number}", headers={"x-api-key": ""})
        locked.http.get("/v1/models")
    grown = {labels: count - before.get(labels, 0) for labels, count in counts().items()}
    assert {labels: count for labels, count in grown.items() if count} == {
        ("none", "other", "4xx", "404"): 3,
        ("/v1/responses/{id}", "GET", "4xx", "401"): 3,
        ("/v1/models", "GET", "2xx", "200"): 3,
    }


def test_the_ready_gauge_follows_the_health(locked, monkeypatch):
    def ready():
        return next(family for family in scrape(locked) if family.name == "candelabra:ready").samples[0].value

    assert ready() == 1
    locked.engine.ready.clear()
    assert ready() == 0
    locked.engine.ready.set()
    monkeypatch.setattr(locked.service, "draining", True)
    assert ready() == 0


def test_the_manual_lists_every_metric_under_its_type(locked, monkeypatch):
    monkeypatch.setattr(locked.engine, "metrics", Metrics(locked.service.settings))
    exported = {
        (family.type, family.name + "_total" * (family.type == "counter"))
        for family in scrape(locked)
        if not family.name.startswith("process_")
    }
    listed = {
        (kind, name)
        for kind, rows in re.findall(r"^\| (gauge|counter|histogram) \|.*\n((?:\|.*\n)+)", MANUAL, re.M)
        for row in rows.splitlines()
        for name in re.findall("`(.+?)`", row.split("|")[1])
    }
    assert exported == listed
    assert "process_start_time_seconds" in {family.name for family in scrape(locked)}
