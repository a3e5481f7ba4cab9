"""A small trained Qwen3.5 that thinks, calls tools and drafts. See `trained_conversations` for what it says.

Training takes about a minute, so the checkpoint is kept in the user's cache folder.
"""

import hashlib
import os
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import transformers
from filelock import FileLock

from testkit.configs import template
from testkit.small_models.small import Small
from testkit.small_models.trained_text import render
from testkit.small_models.trained_weights import train

HERE = Path(__file__).parent
RECIPE = [  # a change to any of these files trains the model again
    HERE / "trained_conversations.py",
    HERE / "trained_text.py",
    HERE / "trained_weights.py",
    HERE / "mtp_oracle.py",
    Path(template.__file__),
    template.TEMPLATE_FILE,
]


@dataclass(frozen=True)
class Trained(Small):
    """The trained checkpoint. Every test run shares `folder`: copy it before changing anything."""

    @cached_property
    def tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.folder)

    def render(self, turn, **variables):
        """The prompt as transformers renders it, and the text that the model answers with."""
        return render(self.tokenizer, turn, **variables)


def load_or_train():
    key = hashlib.sha256(b"".join(map(Path.read_bytes, RECIPE)) + transformers.__version__.encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "candelabra-tests"
    folder = cache / f"qwen-{key.hexdigest()[:16]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch, torch.random.fork_rng([]):
                torch.set_flush_denormal(True)  # a decayed state is full of them, and they are slow
                try:
                    train(Path(scratch, "model"))
                finally:
                    torch.set_flush_denormal(False)
                Path(scratch, "model").rename(folder)
    return Trained(folder, folder)
