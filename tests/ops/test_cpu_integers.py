"""The CPU's integer kernels round their inputs and nothing else: on whole inputs they are exact."""

import pytest
import torch

from candelabra.ops.cpu.library import usable_isas
from candelabra.ops.reference.random_inputs import batch, poison, randn, weight
from tests.ops.backends import cpu
from tests.ops.cases import REFERENCE
from tests.ops.test_matmul import FORMS

INTEGER_FORMS = {
    name: form
    for name, form in FORMS.items()
    if form["kind"] not in ("bf16", "fp16", "fp32", "fp8") and "padded" not in form
} | {
    "int5 in groups of 16": {"kind": "int5", "group": 16, "block": 48},
    "int6 in blocks of 32s": {"kind": "int6", "group": 32, "block": 96},
    "int8 with zeros": {"kind": "int8", "group": 16, "zeros": True},
}


@pytest.fixture(params=usable_isas())
def ops(request):
    torch.manual_seed(0)
    return cpu(request.param)


def product(ops, x, stored):
    out = poison(ops, len(x), stored.rows)
    ops.linear(out, ops.upload(x), ops.pack([stored]))
    return out


def assert_exact(ops, x, stored):
    matrix = stored.dequantize().double()
    wanted = x.double() @ matrix.T + (0 if stored.bias is None else stored.bias)
    assert (
        (product(ops, x, stored) - wanted).abs() <= 2e-6 * (x.abs().double() @ matrix.abs().T).max()
    ).all()


@pytest.mark.parametrize("form", INTEGER_FORMS)
def test_whole_inputs_give_the_exact_product(ops, form):
    x = torch.randint(-127, 128, (23, 384)).float()
    x[:, ::16] = 127
    stored = weight(rows=37, columns=384, **INTEGER_FORMS[form])
    if stored.subscales is not None:
        stored.subscales.random_(-128, 128)
    assert_exact(ops, x, stored)


@pytest.mark.parametrize("form", INTEGER_FORMS)
def test_the_largest_products_do_not_overflow(ops, form):
    stored = weight(rows=256, columns=192, **INTEGER_FORMS[form])
    fields = torch.arange(256) % (1 << stored.bits)  # each row is one value throughout
    stored = stored.with_fields(fields.to(torch.uint8)[:, None].repeat(1, 192))
    signs = torch.tensor([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1]])
    x = torch.cat([signs.repeat(1, 48), signs.repeat_interleave(2, 1).repeat(1, 24)]) * 127.0
    assert_exact(ops, torch.cat([x, -x]), stored)


@pytest.mark.parametrize("form", INTEGER_FORMS)
def test_a_product_does_not_depend_on_the_batch(ops, form):
    x, stored = randn(61, 192), weight(rows=21, columns=192, **INTEGER_FORMS[form])
    together = product(ops, x, stored)
    for size in 1, 7:
        assert torch.equal(torch.cat([product(ops, some, stored) for some in x.split(size)]), together)


@pytest.mark.parametrize("form", INTEGER_FORMS)
def test_a_nan_reaches_every_output_of_its_token(ops, form):
    x = randn(2, 192)
    x[0, 77] = torch.nan
    out = product(ops, x, weight(rows=16, columns=192, **INTEGER_FORMS[form]))
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


@pytest.mark.parametrize(
    "form", [name for name, form in FORMS.items() if not form.keys() & {"padded", "bias"}]
)
def test_an_embedding_of_any_form_is_read_exactly(ops, form):
    table, tokens = weight(rows=37, columns=192, **FORMS[form]), [100, 136, 99, 137, 117, 124]

    def rows(ops):
        out = poison(ops, len(tokens), 192)
        ops.embed(out, ops.pack([table]), 100, 12.0, batch(ops, [(1, 0, 6)], tokens=tokens))
        return out

    torch.testing.assert_close(rows(ops), rows(REFERENCE), rtol=1e-6, atol=1e-6)
