"""Pages that leave a window are used again, and no reply changes by a bit."""

import random

import pytest
import torch

from candelabra.comm.messages import Sampling, window_pages_for_one
from candelabra.daemon.timing import time_steps
from candelabra.limits import NULL, PAGE
from candelabra.models.cache import Cache, windows_of
from candelabra.ops.cpu.backend import CpuOps
from candelabra.ops.cpu.library import usable_isas
from candelabra.runtime.request import Request
from testkit.server.local_rank import Local, load_model
from testkit.small_models import small
from tests.daemon.test_exactness import FEW, replies

LIMITS = {"max_model_len": 400, "pages": 64}


@pytest.fixture(scope="module", params=["mistral", "qwen2"], ids=["every layer", "some layers"])
def model(request, tmp_path_factory):
    folder = small.plain(tmp_path_factory.mktemp(request.param), request.param).folder
    return load_model(folder, CpuOps(1, usable_isas()[0]))


def with_few_pages(model, **options):
    window_pages = window_pages_for_one(*windows_of(model.cache_entries))
    return Local(model, window_pages=window_pages, **LIMITS, **options)


def test_replies_are_those_of_a_cache_that_keeps_every_page(model, monkeypatch):
    text = random.Random(0).choices(list(FEW), k=300)
    sampling = Sampling(temperature=2, logit_bias=FEW, logprobs=1)
    requests = [
        Request(prompt=text[:length], sampling=sampling, max_tokens=24) for length in (300, 37, 210, 5)
    ]

    plain = Local(model, caching=False, **LIMITS)
    plain.runner.cache = Cache(model.ops, model.cache_entries, LIMITS["pages"], 0)  # one table for all layers
    wanted = replies(plain.serve(*requests))

    local = with_few_pages(model, lookups=4)
    capacity, empty = local.scheduler.capacity, model.ops.empty
    assert capacity.window_pages * PAGE < 210
    with monkeypatch.context() as patch:  # new memory may hold anything
        patch.setattr(model.ops, "empty", lambda shape, dtype: empty(shape, dtype).fill_(torch.nan))
        local.runner.allocate_cache(capacity.pages, capacity.slots, capacity.window_pages)
    outputs = [reply for request in requests for reply in local.serve(request, request)]
    assert replies(outputs[::2]) == replies(outputs[1::2]) == wanted
    assert outputs[1][0].cached_tokens == 299 and any(reply[-1].accepted for reply in outputs)
    assert replies(local.serve(*requests)) == wanted


def test_steps_made_without_the_scheduler_fill_the_window_tables(model):
    local = with_few_pages(model)
    assert local.runner.decode_alone([5, 6, 7], recorded=True).isfinite().all()
    assert all(is_finite for _, is_finite, _ in time_steps(local.runner, local.scheduler.capacity))
    null_pages = [pages[NULL] for pages, *table in local.runner.cache.layers if table]
    assert null_pages and not any(page.any() for page in null_pages)
