"""The profile of `scripts/gpu_check`, at full size. Its other parts have tests of their own."""

import pytest

from testkit.full_size_models import MODELS
from testkit.virtual_card import LOG_MARK, PYTHON, ROOT, Cards
from tests.virtual_card.harness import run


@pytest.mark.slow
def test_the_profile_runs_to_its_end(tmp_path):
    """Without values, no logit is finite. torch's own attention is kept from cuDNN, which the card lacks."""
    command = ROOT / "scripts/gpu_check", "--part", "speed", "--output", tmp_path / "table"
    cards = Cards(memory=80 << 30, multiprocessors=132)
    result = run(cards, *command, PYTHON=PYTHON, TORCH_CUDNN_SDPA_DEPRIORITIZED=1)
    log = (tmp_path / "table.log").read_text()
    assert LOG_MARK not in log
    assert all(f"{name}, top-k 20 and top-p 0.95: sample" in result.stdout for name in MODELS), log
