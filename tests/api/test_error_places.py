"""An error says which field is at fault, by the dialect's own name for it, and which prompt of a batch."""

import pytest

from candelabra.api.http import limits
from testkit.small_models.trained_conversations import user
from tests.api.dialects import HELLO, PATHS

LONG = " one" * 300


def error_of(http, path, **body):
    response = http.post(path, json=body)
    assert response.status_code == 400
    return response.json()["error"]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/completions/render", "/invocations"])
@pytest.mark.parametrize("bad", [LONG, "", [49160]], ids=["long", "empty", "unknown token"])
def test_the_bad_prompt_of_a_batch_is_named(server, http, path, bad):
    alone = error_of(http, path, prompt=[bad])
    error = error_of(http, path, prompt=["a", bad, "c"], n=2, stream=True)
    assert error == alone | {"message": f"`prompt[1]`: {alone['message']}"} and error["param"] == "prompt"


@pytest.mark.parametrize(
    "bad",
    [[user(LONG)], [user(LONG * 4000)], HELLO * 3],
    ids=["long", "too long to tokenize", "many messages"],
)
def test_the_bad_conversation_of_a_batch_is_named(server, http, bad, monkeypatch):
    monkeypatch.setattr(limits.MESSAGES, "most", 2)
    error = error_of(http, "/v1/chat/completions/batch", messages=[HELLO, HELLO, bad])
    assert error["message"].startswith("`messages[2]`: ") and error["param"] == "messages"


def test_a_fault_of_the_whole_batch_names_no_prompt(server, http):
    error = error_of(http, "/v1/completions", prompt=["a", "b"], logit_bias={"49160": 1})
    assert error["param"] == "logit_bias" and "prompt[" not in error["message"]
    assert error_of(http, "/v1/completions", prompt=["a"] * 1025)["param"] == "prompt"
    assert error_of(http, "/v1/completions", prompt=["a"] * 513, n=2)["param"] == "n"


@pytest.mark.parametrize("path", [PATHS["responses"], "/v1/responses/input_tokens"])
def test_responses_blames_its_input(server, http, path, monkeypatch):
    assert error_of(http, path, input=LONG * 4000)["param"] == "input"
    monkeypatch.setattr(limits.MESSAGES, "most", 2)
    assert error_of(http, path, input=HELLO * 3)["param"] == "input"
    assert error_of(http, path, input="Hi", messages=HELLO)["param"] == "messages"


def test_a_response_that_does_not_fit_blames_its_input(server, http):
    assert error_of(http, PATHS["responses"], input=LONG)["param"] == "input"


def test_messages_has_the_field_in_its_message(server, http):
    error = error_of(http, PATHS["messages"], messages=HELLO, stop_sequences=list(map(str, range(65))))
    assert error["message"].startswith("stop_sequences: too many")
    assert error_of(http, PATHS["messages"], messages=[user(LONG)])["message"].startswith(
        "prompt is too long"
    )
