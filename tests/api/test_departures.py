"""Preparing a request holds up no other, and stops when its client leaves. Work is counted in calls."""

import gc
import json
import logging
import socket
import threading
import weakref
from contextlib import ExitStack, contextmanager
from itertools import count

import httpx
import pytest
from PIL import JpegImagePlugin

from candelabra.api import jobs
from candelabra.api.grammar import one_of
from candelabra.api.prompt import template
from candelabra.api.prompt.images import Pictures
from candelabra.api.prompt.tokenizer import Detokenizer, Tokenizer
from candelabra.api.reply import grammar_builder
from candelabra.api.workers import pausable, pool
from candelabra.api.workers.turns import Turns
from testkit.small_models.pictures import content, data_url, noise
from testkit.small_models.trained_conversations import assistant, call, result, user
from tests.api.dialects import HELLO, PATHS, body_for
from tests.api.fake import HANG, wait_until
from tests.api.test_images import see

PHOTO = data_url(noise(1200, 900), "jpeg")
SALTS = count()


def function(name, parameters):
    definition = {"name": name, "parameters": {"type": "object"} | parameters, "strict": True}
    return {"type": "function", "function": definition}


TOOLS = [function(f"f{number}", {}) for number in range(20)]


class Spy:
    """Counts a function's calls, and holds one of them up until its work is abandoned or `go` is set."""

    def __init__(self, monkeypatch, owner, name, hold=1):
        self.calls, self.go, self._hold = 0, threading.Event(), hold
        function = getattr(owner, name)

        def spied(*arguments, **options):
            if work := pausable._current.get():
                self.calls += 1
                if self.calls == hold:
                    wait_until(lambda: work.is_abandoned or self.go.is_set())
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, spied)

    def wait(self):
        wait_until(lambda: self.calls >= self._hold)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with see(tmp_path_factory.mktemp("seeing")) as server:
        server.service.workers._slow = Turns(1)  # as on a small machine
        yield server


@pytest.fixture
def seeing(running, caplog):
    caplog.set_level(logging.INFO, "candelabra")
    running.engine.reset()
    yield running
    wait_until(lambda: running.service.open_requests == 0)
    assert running.service.preparing == 0
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@contextmanager
def client_of(server, path, fields):
    """It leaves at the end of the block."""
    body = json.dumps(fields)
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        yield connection


def leave_during(spy, server, path, fields):
    with client_of(server, path, fields):
        spy.wait()
    wait_until(lambda: server.service.open_requests == 0)


def photos(dialect="chat", images=3, **fields):
    """The salt and the media types keep each out of the cache."""
    urls = (PHOTO.replace("jpeg", f"jpeg{number}", 1) for number in range(images))
    return body_for(dialect, [user(content(dialect, *urls))], cache_salt=str(next(SALTS)), **fields)


def test_the_rest_of_a_departed_clients_photos_is_not_decoded(seeing, monkeypatch, caplog, way):
    decodes = Spy(monkeypatch, Pictures, "read", hold=2)
    leave_during(decodes, seeing, PATHS[way.dialect], photos(way.dialect, stream=way.stream))
    assert decodes.calls == 2 and not seeing.engine.requests
    wait_until(lambda: "the client left" in caplog.text)


def test_decoding_stops_inside_a_photo(seeing, monkeypatch):
    blocks = Spy(monkeypatch, JpegImagePlugin.JpegImageFile, "load_read")
    assert len(PHOTO) > 4 * 65536
    leave_during(blocks, seeing, PATHS["chat"], photos())
    assert blocks.calls == 1


MANY = {"prompt": ["Hello"] * 1000}
LONG = [user("Hello"), assistant("", "Hi")] * 50 + HELLO
STRICT = body_for("chat", tools=TOOLS)
OPTIONS = {"oneOf": [{"type": "integer", "const": number} for number in range(20)]}
UNION = body_for("chat", tools=[function("pick", {"properties": {"a": OPTIONS}})])
SCORED = {"prompt": [[100] * 500], "echo": True, "logprobs": 1, "max_tokens": 0}
# For each kind of work: the function that it calls again and again, and a request that needs it.
WORK = {
    "prompts": (Tokenizer, "encode", "/v1/completions", MANY),
    "rendered prompts": (Tokenizer, "encode", "/v1/completions/render", MANY),
    "invocation": (Tokenizer, "encode", "/invocations", MANY),
    "token ids": (jobs.JobBuilder, "_choices", "/v1/completions", {"prompt": [[100]] * 1000}),
    "batch": (Tokenizer, "encode", "/v1/chat/completions/batch", {"messages": [HELLO] * 1000}),
    "huge text": (Tokenizer, "encode", "/tokenize", {"prompt": " " * 2_000_000}),
    "template": (template, "yield_point", "/v1/chat/completions/render", {"messages": LONG}),
    "count": (template, "yield_point", "/v1/messages/count_tokens", body_for("messages", LONG)),
    "detokenize": (Detokenizer, "feed", "/detokenize", {"tokens": [100] * 1000}),
    "grammar": (grammar_builder, "check", PATHS["chat"], STRICT),
    "oneOf": (one_of.Overlaps, "_unmatchable", PATHS["chat"], UNION),
    "background": (Pictures, "read", PATHS["responses"], photos("responses", background=True)),
}


@pytest.mark.parametrize("kind", WORK)
def test_preparation_stops_where_the_client_left(seeing, monkeypatch, kind):
    owner, name, path, fields = WORK[kind]
    spy = Spy(monkeypatch, owner, name)
    leave_during(spy, seeing, path, fields)
    assert spy.calls == 1
    assert not seeing.engine.requests and not seeing.service.backlog


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_not_spelled_for_a_client_that_has_left(seeing, monkeypatch, stream):
    spelled = Spy(monkeypatch, Tokenizer, "label", hold=501)  # the first among the alternatives
    leave_during(spelled, seeing, "/v1/completions", SCORED | {"stream": stream})
    assert spelled.calls == 502


def test_a_chat_passes_the_photos_of_others_and_those_of_departed_clients_are_dropped(
    seeing, http, monkeypatch
):
    decodes = Spy(monkeypatch, Pictures, "read")
    with ExitStack() as clients:
        clients.enter_context(client_of(seeing, PATHS["chat"], photos()))
        decodes.wait()
        later = clients.enter_context(ExitStack())
        for _ in range(11):
            later.enter_context(client_of(seeing, PATHS["chat"], photos()))
        wait_until(lambda: http.get(f"{seeing.url}/load").json() == {"server_load": 12})
        for dialect, path in PATHS.items():
            assert http.post(seeing.url + path, json=body_for(dialect)).status_code == 200
        later.close()
        wait_until(lambda: http.get(f"{seeing.url}/load").json() == {"server_load": 1})
    wait_until(lambda: http.get(f"{seeing.url}/load").json() == {"server_load": 0})
    assert decodes.calls == 1  # of 36
    assert len(seeing.engine.requests) == len(PATHS)


def test_a_large_image_in_a_small_file_is_slow_work(seeing, http, monkeypatch):
    decodes, blank = Spy(monkeypatch, Pictures, "read"), data_url(noise(1, 1).resize((2000, 2000)))
    assert len(blank) < pool.LARGE // 2
    with ExitStack() as clients:
        for _ in range(2 * pool.QUICK_TURNS):
            clients.enter_context(
                client_of(seeing, PATHS["chat"], {"messages": [user(content("chat", blank))]})
            )
        wait_until(lambda: seeing.service.preparing == 2 * pool.QUICK_TURNS)
        decodes.wait()
        assert http.post(seeing.url + PATHS["chat"], json=body_for("chat")).status_code == 200
        assert decodes.calls == 1
        decodes.go.set()
        wait_until(lambda: len(seeing.engine.requests) == 1 + 2 * pool.QUICK_TURNS)
    assert decodes.calls == 1  # the others found it in the cache


def test_a_request_that_is_begun_again_gets_the_same_prompt(agent, ask, monkeypatch):
    history = [user("Look"), assistant("Hm", "Well") | {"tool_calls": [call(1, "f0")]}, result(1, "Here")]
    ask(history, TOOLS[:2])
    monkeypatch.setattr(Turns, "all_taken", True)
    monkeypatch.setattr("candelabra.api.grammar.lark.LONG_GRAMMAR", 0)
    builds = Spy(monkeypatch, jobs.JobBuilder, "chat", hold=0)
    ask(history, TOOLS[:2])
    first, again = agent.engine.requests
    assert builds.calls == 2
    assert (again.prompt, again.sampling.constraint) == (first.prompt, first.sampling.constraint)


def test_a_background_response_outlives_its_connection_until_it_is_cancelled(seeing, http):
    seeing.engine.script = [HANG]
    body, url = photos("responses", background=True), seeing.url + PATHS["responses"]
    response = http.post(url, json=body, headers={"Connection": "close"}).json()
    wait_until(lambda: seeing.service.open_requests == 0 and seeing.engine.running == 1)
    assert http.post(f"{url}/{response['id']}/cancel").json()["status"] == "cancelled"
    wait_until(lambda: seeing.engine.running == 0)


@pytest.mark.parametrize("leaves", [True, False], ids=["departed", "refused"])
def test_a_request_is_freed_without_the_collector(seeing, http, monkeypatch, leaves):
    class Body(dict):
        """A plain dict cannot be referred to weakly."""

    bodies, prepare = [], jobs.prepare

    def watched(service, request, work, fields):
        bodies.append(weakref.ref(body := Body(fields)))
        return prepare(service, request, work, body)

    monkeypatch.setattr("candelabra.api.openai.chat.prepare", watched)
    gc.disable()
    try:
        if leaves:
            leave_during(Spy(monkeypatch, Pictures, "read"), seeing, PATHS["chat"], photos())
        else:
            assert http.post(seeing.url + PATHS["chat"], json=photos(images=5)).status_code == 400
        wait_until(lambda: bodies[0]() is None)
    finally:
        gc.enable()
