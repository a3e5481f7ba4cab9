"""The command that compares two recordings of replies."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

LOGPROB = np.float32(-4.264297)
REPLY = {"token_ids": [3, 1], "logprobs": [None, float(LOGPROB), 0.0]}
NEXT_FLOAT = float(np.nextafter(LOGPROB, np.float32(0)))


@pytest.mark.parametrize(
    ("replies", "verdict"),
    [
        ({"greedy": REPLY}, None),
        ({"greedy": REPLY | {"logprobs": [None, NEXT_FLOAT, 0.0]}}, "1 of 5 values differ; ['logprobs'][1]"),
        ({"greedy": REPLY | {"token_ids": [3]}}, "['token_ids'][1] was 1 and is absent"),
        ({}, "llama, greedy: missing from"),
    ],
    ids=["the same", "one bit", "a token fewer", "no reply"],
)
def test_any_difference_is_reported(tmp_path, replies, verdict):
    for name, content in ("before", {"greedy": REPLY}), ("after", replies):
        (tmp_path / name).mkdir()
        (tmp_path / name / "llama.json").write_text(json.dumps(content))
    command = [sys.executable, "-m", "benchmarks.accuracy.same_replies", "compare"]
    done = subprocess.run(
        [*command, tmp_path / "before", tmp_path / "after"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == (1 if verdict else 0), done.stderr
    assert (verdict or "all 1 replies are the same") in done.stdout
