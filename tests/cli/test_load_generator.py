"""The rates that `candelabra bench` works out from a stream."""

import json

from candelabra.cli.load_generator import Client


def test_tokens_without_text_at_the_end_take_time_too(monkeypatch):
    chunks = {
        1e9 + 1: {"choices": [{"text": "a"}]},
        1e9 + 2: {"choices": [{"text": "b"}]},
        1e9 + 11: {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 11}},
    }
    lines = [(arrival, b"data: " + json.dumps(chunk).encode()) for arrival, chunk in chunks.items()]
    monkeypatch.setattr(Client, "_fetch", lambda *_: lines)
    assert Client("http://127.0.0.1:1", "m").measure(1, 1, 11).decode == 1
