import pytest
import torch

from tests.ops.backends import BACKENDS


@pytest.fixture(params=BACKENDS)
def ops(request):
    torch.manual_seed(0)
    return BACKENDS[request.param]()
