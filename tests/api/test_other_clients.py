"""Clients that are not written in Python, and the offer of HTTP/2 that some of them make."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from candelabra.api.http import limits
from testkit.server.raw_clients import connect, read_answer, request_bytes
from tests.api.dialects import PATHS, body_for, xml_call
from tests.api.fake import EOS

PROGRAMS = Path(__file__).with_name("clients")
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAA\r\n"


def run(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    environment = os.environ | {"no_proxy": "127.0.0.1"}
    done = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=300, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def offering(request, headers=H2C):
    return request.replace(b"\r\n", b"\r\n" + headers, 1)


def chunked(request):
    head, _, body = request.partition(b"\r\n\r\n")
    head = re.sub(rb"Content-Length: \d+", b"Transfer-Encoding: chunked", head)
    chunks = (b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:7], body[7:], b""))
    return head + b"\r\n\r\n" + b"".join(chunks)


@pytest.mark.parametrize("framing", [bytes, chunked])
def test_an_offer_to_upgrade_loses_no_body(agent, way, framing):
    agent.say("</think>Yes")
    request = offering(framing(request_bytes(PATHS[way.dialect], body_for(way.dialect, stream=way.stream))))
    with connect(agent.url) as client:
        for _ in range(2):  # the JDK repeats its offer on the same connection
            client.sendall(request)
            answer = read_answer(client)
            assert answer.status == 200 and 'Yes"' in answer.text
    assert "Hello" in agent.prompt()


@pytest.mark.parametrize(
    "headers",
    [
        b"Connection: Upgrade\r\nUpgrade: websocket\r\n",
        b"connection: close, upgrade\r\nupgrade: h2c\r\n",
        b"Connection: Upgrade\r\nUpgrade: TLS/1.2\r\nUpgrade: h2c\r\n",
        b"Upgrade: h2c\r\n",
        b"Connection: Upgrade\r\n",
    ],
)
def test_any_offer_is_passed_over(server, headers):
    with connect(server.url, offering(request_bytes("/tokenize", {"prompt": "a b"}), headers)) as client:
        assert json.loads(read_answer(client).text)["tokens"] == server.tokens("a b")


@pytest.mark.parametrize("size", [1, 50, 1 << 20], ids=["byte by byte", "in pieces", "at once"])
def test_pipelined_offers_are_answered_in_order(server, size):
    first, second, third = (request_bytes("/tokenize", {"prompt": " a" * count}) for count in (1, 2, 3))
    sent = offering(request_bytes("/health")) + offering(first) + second + offering(chunked(third))
    with connect(server.url) as client:
        for start in range(0, len(sent), size):
            client.sendall(sent[start : start + size])
        answers = b""
        while b'"count":3' not in answers:
            answers += client.recv(1 << 16) or pytest.fail("the connection was closed")
    assert re.findall(rb'ready|"count":\d', answers) == [b"ready", b'"count":1', b'"count":2', b'"count":3']


def test_an_offer_may_wait_to_send_a_large_body(server):
    request = request_bytes("/tokenize", {"prompt": "a", "padding": "x" * 3 * limits.HEAD.most})
    head, gap, body = offering(request, H2C + b"Expect: 100-continue\r\n").partition(b"\r\n\r\n")
    with connect(server.url, head + gap) as client:
        assert client.recv(1 << 16) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(body)
        assert json.loads(read_answer(client).text)["count"] == 1


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (offering(request_bytes("/health"), H2C + b"X: " + b"x" * limits.HEAD.most + b"\r\n"), 431),
        (offering(request_bytes("/tokenize", {}), H2C + b"Transfer-Encoding: chunked\r\n"), 400),
        (b"CONNECT /health HTTP/1.1\r\nHost: localhost\r\n" + H2C + b"\r\n", 405),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
    ],
    ids=["long headers", "two lengths", "connect", "HTTP/2 at once"],
)
def test_a_bad_request_with_an_offer_is_still_refused(server, sent, status):
    with connect(server.url, sent) as client:
        assert read_answer(client).status == status


@pytest.mark.parametrize("flags", [(), ("-H", "Transfer-Encoding: chunked")])
def test_curl_may_ask_for_http2(server, flags):
    reply = run("curl", "-sS", "--http2", *flags, f"{server.url}/tokenize", "-d", '{"prompt": "a b"}')
    assert json.loads(reply)["tokens"] == server.tokens("a b")


def test_the_curl_examples_of_the_manual(agent):
    manual = (Path(__file__).parents[2] / "docs/clients.md").read_text()
    examples = re.findall(r"```sh\n(curl .*?)```", manual, re.DOTALL)
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")

    def message(example, reply):
        agent.say(f"</think>{reply}")
        output = run("sh", "-c", example.replace("http://127.0.0.1:8000", agent.url))
        return json.loads(output)["choices"][0]["message"]

    chat, call, result, schema = examples
    assert message(chat, "Hi")["content"] == message(result, "Hi")["content"] == "Hi"
    assert "snow, -4" in agent.prompt()
    [made] = message(call, xml_call("get_weather", city="Oslo"))["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == {"city": "Oslo"}
    message(schema, "{}")
    assert "country" in agent.engine.requests[-1].sampling.constraint.grammar


@pytest.mark.slow
@pytest.mark.parametrize(("program", "source"), [("java", "ToolLoop.java"), ("node", "tool-loop.mjs")])
def test_a_streamed_tool_loop(agent, program, source):
    if program == "java" and not shutil.which("javac"):
        pytest.skip("running Java's source needs a JDK")
    call = xml_call("get_weather", city='"Oslo", Norge')
    replies = iter([f"I need the forecast.</think>{call}", "Snow, then.</think>It is snowing."])
    agent.engine.script = lambda request: [*agent.tokens(next(replies)), EOS]
    assert run(program, PROGRAMS / source, f"{agent.url}/v1") == "It is snowing.\n"
    assert len(agent.engine.requests) == 2
    assert "snow" in agent.prompt().partition(call)[2]
