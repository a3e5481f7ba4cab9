"""The forms that GGUF's types take on the card: their size, their exactness, and their launches."""

import pytest
import torch

from candelabra.ops.cuda.backend import CudaOps
from candelabra.ops.reference.random_inputs import batch, poison, weight
from testkit.emulator import Emulator
from tests.ops.cases import REFERENCE
from tests.ops.test_matmul import FORMS


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def emulated(arch=90):
    return CudaOps(Emulator(arch, 132))


@pytest.mark.parametrize(
    "form", [name for name, form in FORMS.items() if not form.keys() & {"padded", "bias"}]
)
def test_an_embedding_of_any_form_loses_no_bits(form):
    table, tokens = weight(rows=37, columns=192, **FORMS[form]), [-1, 100, 136, 99, 137, 117, 124]

    def compute(ops):
        out = poison(ops, len(tokens), 192, dtype=torch.float32)
        step = batch(ops, [(2, 9, 1), (1, 0, 6)], tokens=tokens, last_tokens=[0, 0, 120])
        ops.embed(out, ops.pack([table]), 100, 12.0, step)
        return out

    torch.testing.assert_close(compute(emulated()), compute(REFERENCE), rtol=1e-6, atol=1e-6)
