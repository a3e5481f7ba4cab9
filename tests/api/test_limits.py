"""The limits on a request, a full queue, and readers that stall."""

import asyncio
import json
import random
import re
import resource
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack, aclosing
from functools import reduce
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from candelabra.api.generation import run
from candelabra.api.grammar.references import greatest_depth
from candelabra.api.http import limits
from candelabra.api.http.body import StructureCounter
from candelabra.api.jobs import JobBuilder
from candelabra.api.openai.completions import build_completion_job
from candelabra.api.prompt.tokenizer import STRETCH
from tests.api.dialects import HELLO, PATHS, body_for, function
from tests.api.fake import HANG, FakeEngine, wait_until
from tests.api.test_text import cut

# Read anew, because a server that has started lowers some of them where files are scarce.
STATED = runpy.run_path(limits.__file__)
LIMITS = [limit for limit in STATED.values() if isinstance(limit, STATED["Limit"])]


def assert_names(response, limit):
    assert response.status_code == limit.status, response.text[:300]
    assert response.json()["error"]["message"].endswith(f"{limit.what}: the limit is {limit.most:,}")
    assert ("type" in response.json()) == (response.url.path == PATHS["messages"])


def test_the_manual_states_every_limit():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    rows = re.findall(r"^\| (.+?) \| ([\d,]+) \| (4\d\d) \|", manual, re.M)
    assert rows == [(limit.what, f"{limit.most:,}", str(limit.status)) for limit in LIMITS]


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth - 1), [])


def wide(count, value=lambda number: {"type": "integer"}):
    properties = {f"p{number}": value(number) for number in range(count)}
    return {"properties": properties, "required": list(properties), "additionalProperties": False}


@pytest.mark.parametrize(
    "dialect", ["messages", *(pytest.param(d, marks=pytest.mark.slow) for d in ("chat", "responses"))]
)
@pytest.mark.parametrize(
    ("limit", "options"),
    [
        (limits.DEPTH, lambda past: {"other": nested(past - 1)}),
        (limits.CONTAINERS, lambda past: {"other": [[]] * past}),
        (limits.KEYS, lambda past: {"other": dict.fromkeys(range(past))}),
        (limits.VALUES, lambda past: {"other": [0] * past}),
        (limits.MESSAGES, lambda past: {"messages": HELLO * past}),
        (limits.TOOLS, lambda past: {"tools": [function("f", {})] * past}),
        (limits.GRAMMAR, lambda past: {"schema": {"const": "a" * past}}),
        (limits.PROPERTIES, lambda past: {"schema": wide(past)}),
    ],
    ids=lambda value: getattr(value, "what", ""),
)
def test_one_past_a_limit_is_refused_by_name(agent, clients, dialect, limit, options):
    assert_names(clients.http.post(PATHS[dialect], json=body_for(dialect, **options(limit.most + 1))), limit)
    assert not agent.engine.requests


@pytest.mark.parametrize(
    ("limit", "fields"),
    [
        (limits.CHOICES, {"prompt": ["a"] * 513, "n": 2}),
        (limits.STOPS, {"stop": ["a"] * 65}),
        (limits.STOP_LENGTH, {"stop": "a" * 1025}),
        (limits.STOP_TOKENS, {"stop_token_ids": [*range(1025)]}),
        (limits.GRAMMAR, {"guided_choice": ["a" * 1000] * 300}),
        (limits.GRAMMARS, {"guided_json": wide(200), "n": 1000}),
        (limits.DEPTH, {"guided_json": json.dumps({"const": nested(128)})}),
    ],
    ids=lambda value: getattr(value, "what", ""),
)
def test_the_limits_of_openais_own_fields(server, http, limit, fields):
    assert_names(http.post("/v1/completions", json={"prompt": "a"} | fields), limit)


def test_a_prompt_counts_once_for_each_choice(server, http, monkeypatch):
    monkeypatch.setattr(limits.TOKENS, "most", 12)
    assert http.post("/v1/completions", json={"prompt": [[5] * 3] * 2, "n": 2}).status_code == 200
    assert_names(http.post("/v1/completions", json={"prompt": [[5] * 3] * 2, "n": 3}), limits.TOKENS)


def test_a_large_body_is_refused_by_its_header_or_as_it_comes(server, http, monkeypatch):
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 30) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 67108865\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"
    monkeypatch.setattr(limits.BODY, "most", 1000)
    for path in PATHS.values():
        assert_names(http.post(path, content=iter([b" " * 600] * 2)), limits.BODY)


def depth_and_containers(value):
    if not isinstance(value, dict | list):
        return 0, 0
    inner = [*map(depth_and_containers, value.values() if isinstance(value, dict) else value), (0, 0)]
    return 1 + max(depth for depth, _ in inner), 1 + sum(count for _, count in inner)


TRICKY = st.text('\\"[]{},:é', max_size=6)


@given(st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner), max_leaves=12))
def test_the_gauge_ignores_strings_in_any_cutting(value):
    gauge = StructureCounter()
    for chunk in cut(json.dumps(value), random.Random(0)):
        gauge.feed(chunk.encode())
    assert (gauge.deepest, gauge.containers) == depth_and_containers(value)


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def test_a_wide_schema_is_not_taken_for_a_deep_one(agent, clients):
    tree = {"anyOf": [{"type": "null"}, {"type": "array", "items": ref("tree")}]}
    parts = {
        str(number): wide(1, lambda _: ref("tree")) | {"description": "a" * 999} for number in range(500)
    }
    schema = wide(500, ref) | {"$defs": parts | {"tree": tree}}
    assert greatest_depth(schema) < 20
    told = [{"role": "user", "content": "a" * 999}]  # or the schema would be shown, and overflow the context
    assert clients.http.post(PATHS["chat"], json=body_for("chat", told, schema=schema)).status_code == 200


@pytest.mark.parametrize(
    ("name", "link"),
    [
        (lambda _: {}, lambda number: ref(number % 2000)),
        (lambda number: {"$anchor": f"a{number}"}, lambda number: {"$ref": f"#a{number}"}),
        (lambda number: {"$id": f"a{number}"}, lambda number: {"$ref": f"a{number}"}),
    ],
)
def test_a_ring_or_a_chain_of_names_is_deep(name, link):
    parts = {str(number): name(number) | {"items": link(number + 1)} for number in range(2000)}
    assert greatest_depth(link(0) | {"$defs": parts}) >= 4000


def test_a_small_schema_with_a_huge_grammar_is_refused(agent, clients, monkeypatch):
    monkeypatch.setattr(limits.SYMBOLS, "most", 9000)

    def either(number, key):
        return {"anyOf": [ref(number + 1), {"properties": {f"{key}{number}": {"type": "string"}}}]}

    parts = {str(number): {"allOf": [either(number, "a"), either(number, "b")]} for number in range(3)}
    schema = ref(0) | {"$defs": parts | {"3": {"type": "object"}}}
    response = clients.http.post(PATHS["chat"], json=body_for("chat", schema=schema))
    assert response.status_code == 400 and str(limits.SYMBOLS.most) in response.text


def test_lax_tools_too_large_for_a_grammar_can_still_be_forced(agent, clients, monkeypatch):
    monkeypatch.setattr(limits.GRAMMAR, "most", 3000)
    for strict, status in (False, 200), (True, 400):
        tools = [function(f"f{number}", wide(5), strict=strict) for number in range(10)]
        body = body_for("chat", HELLO, tools, choice="required")
        assert clients.http.post(PATHS["chat"], json=body).status_code == status


def test_a_special_token_is_quoted_across_a_stretchs_end(server):
    text = "a" * (STRETCH - 3) + "<|im_end|>" + "a" * 2 * STRETCH
    quoted = server.tokenizer.quote(text)
    assert len(quoted) == len(text) and "<" not in quoted and "|im_end|>" in quoted


@pytest.mark.parametrize("limit", [limits.QUEUE, limits.REQUESTS], ids=["choices", "requests"])
def test_a_full_queue_refuses_until_there_is_room(agent, clients, monkeypatch, limit):
    assert limit.most >= 4096
    monkeypatch.setattr(limit, "most", 2)
    agent.engine.script = [HANG]
    with ExitStack() as streams:
        for _ in range(2):
            streams.enter_context(
                clients.http.stream("POST", PATHS["chat"], json=body_for("chat", stream=True))
            )
        wait_until(lambda: agent.engine.running == 2)
        for dialect, path in PATHS.items():
            assert_names(response := clients.http.post(path, json=body_for(dialect, stream=True)), limit)
            assert "retry-after" in response.headers
        assert clients.http.get("/health").status_code == 200
    wait_until(lambda: agent.service.open_requests == 0)
    agent.say("Yes.")
    assert clients.http.post(PATHS["chat"], json=body_for("chat")).status_code == 200


@pytest.mark.parametrize(
    ("hard", "requests", "connections"), [(256, 164, 192), (1024, 768, 896), (12000, 8192, 10500)]
)
def test_the_limit_on_files_is_raised_or_respected(hard, requests, connections):
    if hard > resource.getrlimit(resource.RLIMIT_NOFILE)[1] > 0:
        pytest.skip("this machine allows too few files")
    check = (
        f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard}));"
        "from candelabra.api.http import limits, process; process.fit_limits_to_files();"
        f"assert (limits.REQUESTS.most, limits.CONNECTIONS.most) == {requests, connections};"
        f"assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == {hard}"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("n", [1, 3])
def test_tokens_that_nobody_reads_stay_in_the_engine(server, n):
    _, job = build_completion_job(JobBuilder(server.service, b""), {"prompt": "a", "n": n, "max_tokens": 200})
    engine, taken = FakeEngine(), []
    engine.script = lambda request: (taken.append(token) or token for token in [100] * 200)

    async def stall():
        async with aclosing(run(job, engine)) as deltas:
            await anext(deltas)
            for _ in range(1000):
                await asyncio.sleep(0)

    asyncio.run(stall())
    assert 0 < len(taken) <= 3 * n and engine.running == 0


def test_a_client_that_stops_reading_holds_up_only_itself(agent, clients):
    taken, body = [], json.dumps(body_for("chat", stream=True, logprobs=True, top_logprobs=20, n=4)).encode()
    agent.engine.script = lambda request: (taken.append(token) or token for token in [100] * 4000)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", httpx.URL(agent.url).port))
        connection.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body) + body
        )
        wait_until(lambda: agent.engine.running == 4)
        agent.say("Yes.")
        seen = -1
        while seen < (seen := len(taken)):
            assert clients.http.post(PATHS["chat"], json=body_for("chat")).status_code == 200
        assert agent.engine.running == 4 and len(taken) < 12000
