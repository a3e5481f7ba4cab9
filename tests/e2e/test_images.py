"""Images through the real command, against transformers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from testkit.server import emulated
from testkit.server.accuracy import BOUND
from testkit.server.process import HTTP, ranks_flag, serve, wait_until
from testkit.small_models.pictures import PAD, content, data_url, logprobs_of, noise, seeing_model
from testkit.small_models.trained_conversations import user
from tests.api.dialects import WAYS, Clients

SMALL_STEPS = "--max-num-batched-tokens", 20, "--max-num-seqs", 2, "--cache-memory", "64MiB"
SIZES = [(20, 20), (200, 120), (77, 333), (900, 600)]
CPU_BOUND = 0.001  # on the mean error


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeing_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def oracle(model):
    return model.oracle()


@pytest.fixture(scope="module", params=[pytest.param(1, marks=pytest.mark.slow), 2])
def server(model, request):
    with serve(model.folder, *ranks_flag(request.param), *SMALL_STEPS) as server:
        yield server


def body_of(images, max_tokens=8):
    options = {"logprobs": True, "top_logprobs": 5, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    message = user(content("chat", "See", *map(data_url, images), "?"))
    return options | {"messages": [message], "max_tokens": max_tokens, "logit_bias": {PAD: -100}}


def ask(server, images, **options):
    return HTTP.post(f"{server.url}/v1/chat/completions", json=body_of(images, **options))


def check(response, oracle, images, bound=CPU_BOUND):
    """Returns how many of the prompt's tokens were cached, and how many it has."""
    assert response.status_code == 200, response.text
    reply = response.json()
    [choice], usage = reply["choices"], reply["usage"]
    replied, scores = choice["token_ids"], choice["logprobs"]["content"]
    wanted = logprobs_of(oracle, reply["prompt_token_ids"] + replied, images)[-len(replied) :]
    wanted = torch.cat([wanted.gather(1, torch.tensor(replied)[:, None]), wanted.topk(5).values], 1)
    found = torch.tensor([[each["logprob"] for each in (s, *s["top_logprobs"])] for s in scores])
    error = (found - wanted).abs().mean().item()
    print(f"{[image.size for image in images]}: mean logprob error {error:.5f}")
    assert error < bound
    return usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_logprobs_match_transformers(server, oracle, size):
    images = [noise(*size)]
    check(ask(server, images), oracle, images)


def test_several_images_are_cached_until_a_pixel_changes(server, oracle):
    images = [noise(128, 96, 1), noise(64, 160, 1), noise(96, 96, 1)]
    check(ask(server, images), oracle, images)
    cached, length = check(ask(server, images), oracle, images)
    assert cached > length - 16  # past the last image
    images[0].putpixel((127, 95), tuple(value ^ 1 for value in images[0].getpixel((127, 95))))
    cached, _ = check(ask(server, images), oracle, images)
    assert cached <= len("_user\nSee_")


def test_every_dialect_sees_the_same(server):
    with Clients(server.url) as clients:

        def answer(way, seed):
            message = user(content(way.dialect, data_url(noise(100, 70, seed), "webp"), "What is it?"))
            return clients.ask(way, [message], limit=8, temperature=0)

        first, *others = (answer(way, seed=0) for way in WAYS)
        assert first.reasoning and all(other == first and other.usage[1] for other in others)
        assert answer(WAYS[0], seed=1) != first


def test_requests_in_the_tower_and_in_the_queue_are_dropped_when_their_clients_leave(server):
    def load():
        return server.get("/load").json()["server_load"]

    def in_engine():
        metrics = server.metrics()
        return metrics["vllm:num_requests_running"], metrics["vllm:num_requests_waiting"]

    before = server.metrics()
    with ExitStack() as frozen, ExitStack() as clients:
        for rank in server.ranks():  # so that the first image stays in the tower
            rank.suspend()
            frozen.callback(rank.resume)
        for seed in range(4):
            body = body_of([noise(512, 512, seed)]) | {"stream": True}
            clients.enter_context(HTTP.stream("POST", f"{server.url}/v1/chat/completions", json=body))
        wait_until(lambda: load() == sum(in_engine()) == 4 and all(in_engine()), "all four in the engine")
        clients.close()
        wait_until(lambda: load() == 0, "their end")
    server.complete([1], max_tokens=1)
    gained = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert gained["vllm:generation_tokens_total"] == 1
    # Two steps may have been sent before the clients left. One of the images alone takes thirteen.
    assert gained["vllm:iteration_tokens_total_count"] <= 3


@pytest.mark.slow
def test_a_reply_goes_on_after_a_rank_dies(server, oracle):
    images = [noise(96, 64, 2), noise(64, 128, 2)]
    with ThreadPoolExecutor(1) as pool:
        before = server.metrics()["vllm:generation_tokens_total"]
        response = pool.submit(ask, server, images, max_tokens=200)
        wait_until(lambda: server.metrics()["vllm:generation_tokens_total"] > before, "the first token")
        server.ranks()[-1].kill()
        assert not response.done()
        check(response.result(), oracle, images)
    assert server.metrics()["candelabra:restarts_total"] == 1


@pytest.mark.slow
def test_without_the_tower_images_are_refused(model):
    with serve(model.folder, "--language-model-only", *SMALL_STEPS) as server:
        response = ask(server, [noise(64, 64)])
        assert response.status_code == 400
        assert "--limit-mm-per-prompt allows 0" in response.json()["error"]["message"]
        assert ask(server, []).status_code == 200


@pytest.mark.slow
def test_on_two_emulated_gpus(model, oracle):
    images, flags = [noise(100, 70), noise(64, 128)], [*ranks_flag(2), *SMALL_STEPS]
    with serve(model.folder, *flags, command=emulated.COMMAND, env=emulated.ENVIRONMENT) as server:
        check(ask(server, images), oracle, images, BOUND)
