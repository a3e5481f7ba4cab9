"""Rehearse `benchmarks.gpu.serving`, which costs time on a real card."""

import pytest

from testkit.virtual_card import LOG_MARK, PYTHON, ROOT, Cards
from tests.virtual_card.harness import run


@pytest.mark.slow
def test_every_row_gets_a_figure(tmp_path):
    command = PYTHON, "-m", "benchmarks.gpu.serving", "--rehearse", "--seconds", 0.5, "--output", tmp_path
    result = run(Cards(memory=16 << 30, multiprocessors=132), *command, PYTHONPATH=ROOT)
    logs = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert result.returncode == 0, result.stdout + result.stderr + logs
    assert LOG_MARK not in logs
    assert result.stdout == (tmp_path / "table.md").read_text()
    assert "These numbers are not speeds" in result.stdout
    assert result.stdout.count(" tokens/s") == 10
    assert result.stdout.count("a round of 3.0 drafts") == 3
    assert "without reading weights" in result.stdout
