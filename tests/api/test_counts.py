"""The routes that count or list a prompt's tokens give those that the same request would run."""

import pytest

from tests.api.dialects import PATHS, body_for
from tests.api.test_truncation import chat_of

COUNTS = {
    "chat": ("/tokenize", "count"),
    "responses": ("/v1/responses/input_tokens", "input_tokens"),
    "messages": ("/v1/messages/count_tokens", "input_tokens"),
}


@pytest.mark.parametrize("dialect", COUNTS)
@pytest.mark.parametrize(
    ("rounds", "fields"),
    [
        (1, {}),
        (1, {"enable_thinking": True}),
        (3, {"truncate_prompt_tokens": 20}),
        (80, {"truncate_prompt_tokens": -1, "max_tokens": 9}),
        (80, {"truncation": "auto"}),
    ],
    ids=str,
)
def test_a_conversation(agent, clients, dialect, rounds, fields):
    body, (path, name) = body_for(dialect, chat_of(rounds)) | fields, COUNTS[dialect]
    if not fields and dialect == "messages":  # each API's own default
        body.pop("thinking", None)
    clients.http.post(PATHS[dialect], json=body).raise_for_status()
    assert clients.http.post(path, json=body).json()[name] == len(agent.engine.requests[-1].prompt)


@pytest.mark.parametrize("keep", [3, -1])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text(server, http, keep, side):
    cut = {"truncate_prompt_tokens": keep, "truncation_side": side, "max_tokens": 9}
    body = {"prompt": "first" + " one" * 300 + " last"} | cut
    http.post("/v1/completions", json=body).raise_for_status()
    assert http.post("/tokenize", json=body).json()["tokens"] == server.engine.requests[-1].prompt
