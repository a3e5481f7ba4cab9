from textwrap import dedent

from testkit.virtual_card import LOG_MARK, PYTHON, Cards
from tests.virtual_card.harness import run


def test_a_card_rounds_as_the_processor_does():
    source = """
        import torch
        from candelabra.models.weights.isq.budget import ERRORS
        from candelabra.models.weights.isq.recipe import INT8
        from candelabra.models.weights.isq.rounding import quantize
        from candelabra.ops.weight import Weight

        torch.manual_seed(0)
        stack = Weight("plain", torch.randn(2, 8, 512).bfloat16())
        for scheme in INT8, *ERRORS:
            for protect in False, True:
                card, host = (quantize(stack, scheme, torch.device(on), protect) for on in ("cuda", "cpu"))
                assert torch.equal(card.dequantize(), host.dequantize()), scheme
    """
    result = run(Cards(values=True), PYTHON, "-c", dedent(source))
    assert (result.returncode, LOG_MARK in result.stderr) == (0, False), result.stderr
