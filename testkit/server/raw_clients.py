"""Clients that work on bare sockets, so that they can stop at any byte. They reach loopback only."""

import json
import select
import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit

PATIENCE = 300  # seconds; only a server that hangs takes this long


def request_bytes(path, body=None):
    """A GET, or with a body a POST."""
    if body is None:
        return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


def connect(url, first_bytes=b"", small_buffer=False):
    """With a `small_buffer`, the server soon notices if the client does not read."""
    client = socket.socket()
    client.settimeout(PATIENCE)
    if small_buffer:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", urlsplit(url).port))
    client.sendall(first_bytes)
    return client


def read_answer(client):
    """The next response, with its whole body as `text`."""
    response = HTTPResponse(client)
    response.begin()
    response.text = response.read().decode()
    return response


def has_news(client):
    """Whether the server has sent something, or has closed the connection."""
    poll = select.poll()
    poll.register(client, select.POLLIN)
    return bool(poll.poll(0))


def with_file_limit(files, command):
    """The command, under a limit on open files that it cannot raise."""
    return "sh", "-c", f'ulimit -n {files} && exec "$@"', "sh", *command
