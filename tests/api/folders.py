"""Model folders without weights: real ones, and small ones made for a test."""

import json
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHECKPOINTS = Path(__file__).resolve().parents[3] / "shared" / "checkpoints"

# Like Qwen3.5's: it opens the reply's reasoning itself, and drops the reasoning of earlier turns.
THINKING_TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late system message') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


@cache
def hub_folder(name):
    cached = try_to_load_from_cache(name, "tokenizer.json")
    if isinstance(cached, str):
        return Path(cached).parent
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt"]))


def write_folder(folder, files):
    """SmolLM2's tokenizer and an empty config, overlaid with `files`. None removes one."""
    tokenizer = (hub_folder(SMOLLM) / "tokenizer.json").read_text("utf-8")
    for name, content in ({"tokenizer.json": tokenizer, "config.json": {}} | files).items():
        if content is not None:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder
