"""A machine that cannot serve gets one line, with the card, the need and the remedy."""

import re
import sys

import pytest
import torch

from testkit.virtual_card import Cards
from tests.virtual_card.harness import COMMAND, run, torch_cuda

GIB = 1 << 30
CARD = r"GPU 0 \(Virtual sm_\d+, sm_\d+, driver for CUDA [\d.]+\): "


def last_words(cards, model, *flags, command=COMMAND, **options):
    result = run(cards, *command, "--w", model.folder, "--p", 0, *flags, **options)
    assert result.returncode == 1
    *log, error = result.stderr.splitlines()
    assert all(re.match(r"[\d-]{10} [\d:.]{12} [A-Z]+ ", line) for line in log), result.stderr
    return error


@pytest.mark.parametrize(
    "cards, message",
    [
        (Cards(archs=()), "there is no GPU 0: the driver shows 0.*--cpu"),
        (Cards(start_error=803), "GPU 0 cannot be used, as the NVIDIA driver does not start.*reboot"),
        (Cards(archs=(75,), driver=11080), CARD + r"it needs driver 525 \(CUDA 12\).*update the driver"),
        (Cards(archs=(61,)), CARD + "Candelabra needs sm_70 or newer: use another card"),
        (Cards(occupied=24 * GIB - 1), CARD + "it is full.*0.5 GiB.*another card with --d"),
        (Cards(occupied=24 * GIB - (600 << 20)), "the model needs .* on Virtual sm_90 .* of it in use"),
    ],
    ids=["no card", "driver updated", "old driver", "old card", "full", "nearly full"],
)
def test_a_card_that_cannot_serve(small_qwen, cards, message):
    assert re.match(f"error: rank 0: {message}", last_words(cards, small_qwen, "--d", 0))


def test_a_card_that_is_not_there(small_qwen):
    error = last_words(Cards(archs=(90, 90)), small_qwen, "--d", "0,2")
    assert re.match("error: rank 1: there is no GPU 2: the driver shows 2.*choose --d from 0,1", error)


def test_wheels_of_the_wrong_cuda(small_qwen):
    mismatches = {
        13: [
            (Cards(archs=(120,), driver=12080), r"CUDA 13, which needs driver 580.*'\.\[cuda12\]'"),
            (Cards(archs=(70,)), r"no code for sm_70.*'\.\[cuda12\]'"),
        ],
        12: [(Cards(archs=(103,)), r"no code for sm_103.*'\.\[cuda13\]'")],
    }
    for cards, message in mismatches[torch_cuda()]:
        assert re.match(f"error: rank 0: {CARD}torch .*{message}", last_words(cards, small_qwen, "--d", 0))


@pytest.mark.skipif(bool(torch.version.cuda), reason="the tests' own torch is a CUDA build")
def test_a_cpu_build_of_torch(small_qwen):
    error = last_words(Cards(), small_qwen, "--d", 0, command=(sys.executable, "-m", "candelabra"))
    assert re.match(rf"error: rank 0: {CARD}torch \S+ is built without CUDA.*'\.\[cuda13\]'", error)


def test_an_old_card_and_a_new_one_must_add_in_one_type(small_qwen):
    assert "give --dtype float16" in last_words(Cards(archs=(75, 86)), small_qwen, "--d", "0,1")


@pytest.mark.parametrize(
    "environment, remedy",
    [({}, "NCCL_P2P_DISABLE=1|--shm-size"), ({"NCCL_CUMEM_HOST_ENABLE": 1}, "NCCL_CUMEM_HOST_ENABLE=0")],
)
def test_a_collective_that_fails(small_qwen, environment, remedy):
    cards, planted = Cards(archs=(90, 90)), ["failing collective"]
    error = last_words(cards, small_qwen, "--d", "0,1", planted=planted, **environment)
    assert re.match(rf"error: rank \d: NCCL failed on GPU \d: .*unhandled system error.*({remedy})", error)
