import pytest
import torch

from candelabra.models.weights.isq import GROUPS, quantize
from candelabra.ops.weight import BITS, Weight
from testkit.small_models.reading import llama_tensors, load_model, loader, random_matrix, write_checkpoint

KINDS = pytest.mark.parametrize("kind", GROUPS)


def nearest(x, kind):
    """Rounding with no search: each group's largest weight sits on the lowest code."""
    groups, middle = x.unflatten(-1, (-1, GROUPS[kind])), 2 ** (BITS[kind] - 1)
    steps = (groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -middle).half().float()
    return ((groups / steps).round().clamp(-middle, middle - 1) * steps).flatten(-2)


@pytest.mark.parametrize(("kind", "share"), [("int8", 0.97), ("int4", 0.92)])
def test_the_search_errs_less_than_plain_rounding(kind, share):
    torch.manual_seed(0)
    x = random_matrix(700, 512).bfloat16()  # several chunks
    weight = quantize(Weight("plain", x), kind)
    assert (weight.kind, weight.group) == (kind, GROUPS[kind])
    assert (weight.dequantize() - x).square().sum() < share * (nearest(x.float(), kind) - x).square().sum()


@KINDS
def test_a_slice_of_a_stack_rounds_as_its_matrices_do(kind):
    stack = random_matrix(3, 40, 512)[:, 5:30, 128:384]
    apart = [quantize(Weight("plain", matrix.contiguous()), kind).dequantize() for matrix in stack]
    assert torch.equal(quantize(Weight("plain", stack), kind).dequantize(), torch.stack(apart))


@KINDS
def test_zeros_and_tiny_weights_stay_finite(kind):
    x = torch.tensor([0, 1e-38, 1e-12, -0.5])[:, None].expand(4, 128)
    torch.testing.assert_close(quantize(Weight("plain", x), kind).dequantize(), x, atol=1e-11, rtol=1e-3)


@KINDS
def test_meta_tensors_give_the_same_size(kind):
    x = random_matrix(2, 48, 192)
    assert quantize(Weight("plain", x.to("meta")), kind).nbytes == quantize(Weight("plain", x), kind).nbytes


def test_ragged_and_quantized_matrices_stay():
    ragged, done = (
        Weight("plain", random_matrix(4, 40)),
        quantize(Weight("plain", random_matrix(4, 64)), "int8"),
    )
    assert quantize(ragged, "int4") is ragged
    assert quantize(done, "int4") is done


@pytest.mark.parametrize(("isq", "layers"), [("int8", "int8"), ("head-int8", "plain")])
def test_a_tied_head_is_quantized_and_its_embedding_is_not(tmp_path, isq, layers):
    model = load_model(loader(write_checkpoint(tmp_path, llama_tensors(), tie_word_embeddings=True), isq=isq))
    matrices = model.embedding, model.head, model.layers[0].mixer.inputs
    assert [matrix[0].kind for matrix in matrices] == ["plain", "int8", layers]
