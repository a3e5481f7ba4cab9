"""Two users of the real command, whose keys come from the environment."""

import os

import msgspec
import pytest

from candelabra.comm.messages import Launch
from candelabra.settings import Settings
from testkit.server.process import HTTP, serve
from testkit.small_models.pictures import content, data_url, noise, seeing_model
from testkit.small_models.trained_conversations import user
from tests.api.dialects import WAYS, Clients

KEYS = "key-of-alice", "key-of-carol"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A hybrid model that takes images."""
    environment = os.environ | {"CANDELABRA_API_KEY": ",".join(KEYS), "VLLM_API_KEY": "key-of-nobody"}
    folder = seeing_model(tmp_path_factory.mktemp("seeing")).folder
    with serve(folder, "--verbose", "--cache-memory", "64MiB", env=environment) as server:
        yield server


@pytest.fixture(scope="module")
def users(server):
    with Clients(server.url, KEYS[0]) as alice, Clients(server.url, KEYS[1]) as carol:
        yield alice, carol


def post(server, key, path, **body):
    return HTTP.post(server.url + path, json=body, headers={"x-api-key": key})


@pytest.mark.parametrize("way", [pytest.param(w, marks=[pytest.mark.slow] * w.stream) for w in WAYS], ids=str)
def test_a_prompt_is_cached_for_its_key_and_salt_alone(users, way):
    alice, carol = users
    messages = [user(content(way.dialect, f"A secret for {way}", data_url(noise(64, 64)), "?"))]
    tries = (alice, None), (carol, None), (alice, "one"), (alice, "two"), (carol, "one")

    def cached():
        salts = ((client, {"cache_salt": f"{way} {salt}"} if salt else {}) for client, salt in tries)
        return [client.ask(way, messages, limit=1, **salt).usage[1] for client, salt in salts]

    first, second = cached(), cached()
    assert first[0] == first[1] and first[2:] == [0, 0, 0]  # both keys have had the same requests before
    assert min(second) > max(first)


def test_neither_usage_nor_metrics_tell_a_right_guess_from_a_wrong_one(server):
    def probe(key, prompt):
        before = server.metrics()
        reply = post(server, key, "/v1/completions", prompt=prompt, max_tokens=1).json()
        names = "vllm:prefix_cache_hits_total", "vllm:iteration_tokens_total_sum"
        after = server.metrics()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], *(
            after[n] - before[n] for n in names
        )

    right, wrong = [70] * 35 + [7, 9], [71] * 35 + [7, 9]
    probe(KEYS[0], right)
    assert probe(KEYS[1], right) == probe(KEYS[1], wrong) == (0, 0, 37)
    assert probe(KEYS[0], right) == (36, 36, 1)


def test_a_stored_response_belongs_to_its_key(server):
    def create(key, **fields):
        return post(server, key, "/v1/responses", **{"input": "Hi", "max_output_tokens": 4} | fields)

    first = create(KEYS[0], seed=1).json()
    path, reference = f"/v1/responses/{first['id']}", [user("And?"), {"id": first["output"][0]["id"]}]
    for key, status in zip(KEYS, (200, 404), strict=True):
        answers = [
            HTTP.get(server.url + path, headers={"x-api-key": key}),
            post(server, key, f"{path}/cancel"),
            create(key, previous_response_id=first["id"]),
            create(key, input=reference),
        ]
        assert [answer.status_code for answer in answers] == [status] * 4

    def reply_after(key, item_id):
        """Earlier in a history, an item that is not stored leaves a note."""
        answer = create(key, input=[{"id": item_id}, user("And?")], temperature=0, top_logprobs=1).json()
        return answer["usage"]["input_tokens"], [item["content"] for item in answer["output"]]

    stored = first["output"][0]["id"]
    assert reply_after(KEYS[1], stored) == reply_after(KEYS[1], "msg_unknown") != reply_after(KEYS[0], stored)


def test_keys_lock_the_server_and_stay_in_the_main_process(server):
    assert (
        server.get("/v1/models").status_code == post(server, "key-of-nobody", "/tokenize").status_code == 401
    )
    assert "2 API keys from CANDELABRA_API_KEY" in server.log() and "key-of" not in server.log()
    assert all("key-of" not in str(rank.environ()) for rank in server.ranks()) and server.ranks()
    assert b"key-of" not in msgspec.json.encode(Launch(Settings(model="", api_keys=KEYS), 0, ""))


@pytest.mark.slow
def test_on_an_open_address_a_strangers_page_is_refused(tmp_path):
    with serve(seeing_model(tmp_path).folder, "--h", "0.0.0.0", ready=False) as server:
        url, host = server.url.replace("0.0.0.0", "127.0.0.1") + "/v1/models", "stranger.example"
        page = {"host": host, "origin": f"http://{host}"}
        answers = [HTTP.get(url, headers=headers) for headers in (page, {"host": host})]
        assert [answer.status_code for answer in answers] == [403, 200]
