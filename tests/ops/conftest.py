import pytest
import torch

from tests.ops.backends import BACKENDS

SLOW = {"cuda-sm120": pytest.mark.slow}


@pytest.fixture(params=[pytest.param(name, marks=SLOW.get(name, ())) for name in BACKENDS])
def ops(request):
    torch.manual_seed(0)
    return BACKENDS[request.param]()
