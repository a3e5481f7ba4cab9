"""Libraries that do not suit a card. tests/virtual_card has the same for the real ones."""

import ctypes.util

import pytest

from candelabra.cards import Card
from candelabra.daemon.platforms.libraries import Builds, check_builds, open_gpu
from candelabra.errors import CandelabraError

T4, V100 = Card(3, "T4", 75, (13, 0)), Card(3, "V100", 70, (13, 0))
RTX_4090, RTX_5090 = Card(3, "RTX 4090", 89, (12, 4)), Card(3, "RTX 5090", 120, (12, 8))
CU126 = Builds("2.13.0+cu126", 12, 12, (50, 60, 70, 75, 80, 86, 90))
CU128 = Builds("2.10.0+cu128", 12, 12, (70, 75, 80, 86, 90, 100, 120))
CU130 = Builds("2.13.0+cu130", 13, 13, (75, 80, 86, 90, 100, 120))
CPU = Builds("2.13.0+cpu", None, None, ())


@pytest.mark.parametrize(
    "card, builds, need, extra",
    [
        (RTX_4090, CU130, "CUDA 13, which needs driver 580", "cuda12"),
        (RTX_5090, CU126, "no code for sm_120", "cuda12"),
        (V100, CU130, "no code for sm_70", "cuda12"),
        (T4, CPU, "built without CUDA.*--cpu", "cuda13"),
        (V100, CPU, "built without CUDA", "cuda12"),
        (T4, CU130._replace(cupy_cuda=None), "CuPy is missing", "cuda13"),
        (T4, CU130._replace(cupy_cuda=12), "CUDA 13 and CuPy for CUDA 12", "cuda13"),
    ],
)
def test_a_mismatch_names_the_card_the_need_and_the_remedy(card, builds, need, extra):
    with pytest.raises(CandelabraError, match=rf"^GPU 3 \({card.name}, .*{need}.*scripts/setup.*\[{extra}\]"):
        check_builds(card, builds)


@pytest.mark.parametrize("card, builds", [(T4, CU130), (T4, CU128), (V100, CU126), (RTX_4090, CU128)])
def test_builds_that_suit_pass(card, builds):
    assert check_builds(card, builds) is None


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="a driver is installed")
def test_without_a_driver_the_cpu_is_offered():
    with pytest.raises(CandelabraError, match=r"^GPU 0 .* no NVIDIA driver is installed.*--cpu"):
        open_gpu(0)
