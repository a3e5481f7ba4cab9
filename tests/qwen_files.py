"""Qwen's own files, which this repository does not hold. Only a test whose point is such a file reads one."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "shared" / "checkpoints"
TEMPLATES = [
    "Qwen3.5-0.8B",
    "Qwen3.5-35B-A3B-GPTQ-Int4",
    "Qwen3.6-27B-FP8",
]  # an upload for each that differs


def qwen_folder(upload):
    if not FOLDER.is_dir():
        pytest.skip("they test Qwen's own template or config, and ../shared/checkpoints does not hold it")
    return FOLDER / upload


def qwen_template(upload):
    return (qwen_folder(upload) / "chat_template.jinja").read_text("utf-8")
