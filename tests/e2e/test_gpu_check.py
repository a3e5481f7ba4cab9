"""`scripts/gpu_check`, kept working for the day when there is a card."""

import subprocess

import pytest

from benchmarks import gpu_check, gpu_models, gpu_speed
from candelabra.comm.collectives import Alone
from candelabra.daemon.shapes import Ledger, ShapeOps
from candelabra.models.config import read_config
from candelabra.models.decoder import Decoder
from candelabra.models.generated import Generated
from candelabra.models.loader import Loader
from candelabra.ops.cuda.tuning import Tuning


@pytest.mark.slow
def test_the_rehearsal_passes_every_part(tmp_path):
    command = gpu_check.ROOT / "scripts/gpu_check", "--rehearse", "--output", "table.md"
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    table = (tmp_path / "table.md").read_text()
    assert "not speeds" in table
    rows = [line.split(" | ") for line in table.splitlines()]
    assert {row[0][2:] for row in rows if "passed" in row} == set(gpu_check.PARTS)
    assert all(f"{name}, decode of 1" in table for name in gpu_models.MODELS)
    assert all(f": {op}" in table for op in gpu_speed.OPS)
    assert all(f"with {name}=" in table for name in Tuning._fields)


@pytest.mark.parametrize(
    "part, result, what",
    [
        (gpu_check.Part(9, ["no_such_package"], "gpu_graphs"), "skipped", "needs no_such_package"),
        (gpu_check.Part(9, [], "no_such_part"), "FAILED", "No module named"),
        (gpu_check.Part(0, [], "gpu_graphs"), "FAILED", "ran past 0 s"),
    ],
)
def test_a_part_that_did_not_run_has_not_passed(monkeypatch, part, result, what):
    monkeypatch.setitem(gpu_check.PARTS, "graphs", part)
    [row] = gpu_check.run_part("graphs", True, part.seconds)
    assert row["result"] == result
    assert what in row["what"]


def test_the_limits_add_up_to_less_than_eight_minutes():
    assert sum(part.seconds for part in gpu_check.PARTS.values()) < 8 * 60


@pytest.mark.parametrize("name", gpu_models.MODELS)
def test_the_generated_models_are_the_real_ones(real_configs, name):
    config = read_config(real_configs / name)
    ours, real = gpu_models.loader(name, ShapeOps()), Loader(config, Generated(config), ShapeOps())
    with Ledger():
        first, second = (Decoder(load, Alone()) for load in (ours, real))
    assert ours.weight_bytes == real.weight_bytes
    assert first.cache_entries == second.cache_entries
