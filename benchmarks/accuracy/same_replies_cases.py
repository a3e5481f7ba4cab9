"""What `same_replies` records: a small model of each family and of each weight format, and its requests."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import transformers

from testkit.server.accuracy import random_prompt
from testkit.small_models import pictures, small, trained
from testkit.small_models.trained_conversations import TURNS, user
from testkit.small_models.writers import FORMATS

transformers.logging.disable_progress_bar()

CHUNK = 40  # tokens in a step
LONG = random_prompt(110)  # it takes three chunks, and is longer than the sliding windows of 20 and 24
ANY = {"seed": 1, "temperature": 0.8, "max_tokens": 24, "return_token_ids": True}
COMPLETION = ANY | {"logprobs": 3, "ignore_eos": True}
CHAT = ANY | {"logprobs": True, "top_logprobs": 3}
FILTERS = {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "presence_penalty": 0.5}
SCHEMA = {
    "type": "object",
    "properties": {"size": {"type": "integer"}, "colour": {"enum": ["red", "green"]}},
    "required": ["size", "colour"],
    "additionalProperties": False,
}
TEXT_REQUESTS = {
    # A reply of only two different tokens repeats itself, so some lookup drafts are right and some wrong.
    # It comes first, before the server has learnt that drafts seldom pay with random weights.
    "drafts": COMPLETION | {"prompt": [7, 8] * 8, "logit_bias": {7: 100, 8: 100}, "max_tokens": 64},
    "greedy": COMPLETION | {"prompt": random_prompt(9, seed=1), "temperature": 0},
    "sampled": COMPLETION | FILTERS | {"prompt": random_prompt(9, seed=2)},
    "prompt logprobs": COMPLETION | {"prompt": LONG, "echo": True},
    "cache hit": COMPLETION | {"prompt": LONG + random_prompt(9, seed=3)},
    "grammar": COMPLETION | {"prompt": "JSON:", "ignore_eos": False, "structured_outputs": {"json": SCHEMA}},
}
IMAGE = pictures.content("chat", "See", pictures.data_url(pictures.noise(300, 200)), "?")
LOOK = CHAT | {"messages": [user(IMAGE)], "ignore_eos": True, "logit_bias": {pictures.PAD: -100}}
IMAGE_REQUESTS = TEXT_REQUESTS | {"image": LOOK, "cached image": LOOK | {"seed": 2}}
TRAINED_REQUESTS = {
    f"turn {number}": CHAT
    | {"messages": turn.messages, "tools": turn.tools, "max_tokens": 200}
    | {"chat_template_kwargs": {"enable_thinking": turn.thinking}}
    for number, turn in enumerate(TURNS)
}


class Case(NamedTuple):
    """One server's run. `write` makes a checkpoint somewhere in an empty folder, and returns a `Small`."""

    write: Callable
    ranks: int = 1
    flags: tuple = ()
    requests: dict = TEXT_REQUESTS

    def checkpoint(self, folder: Path) -> Path:
        """It is written only once, so that every recording is of the same weights."""
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=folder.parent) as scratch:
                model = self.write(Path(scratch, "model"))
                model.folder.rename(folder)
        return folder


def plain(family):
    return partial(small.plain, kind=family)


def quantized(family, format_name, modules="_proj|lm_head"):
    config, write = FORMATS[format_name]
    return lambda root: small.quantized(root, family, modules, config, lambda name, w, _: write(name, w))


def copy_of_trained(folder):
    shutil.copytree(trained.load_or_train().folder, folder)
    return small.Small(folder, folder)


HYBRID = "(in_proj_qkv|in_proj_z|_proj).weight"  # all projections of a Qwen3.5 but the DeltaNet's two gates
CASES = {
    "llama": Case(plain("llama")),
    "mistral": Case(plain("mistral"), ranks=2),  # a sliding window in every layer
    "qwen2": Case(plain("qwen2")),  # a sliding window in one layer of two
    "qwen3": Case(plain("qwen3")),
    "qwen3_moe": Case(plain("qwen3_moe")),
    "granite": Case(plain("granite")),
    "granitemoe": Case(plain("granitemoe"), ranks=2),
    "qwen3_5": Case(pictures.seeing_model, ranks=2, requests=IMAGE_REQUESTS),
    "qwen3_5_moe-gptq": Case(small.official_gptq, ranks=2, requests=IMAGE_REQUESTS),
    # Only a trained MTP head has its drafts accepted.
    "trained-mtp": Case(copy_of_trained, flags=("--lookup", 0), requests=TRAINED_REQUESTS),
    "gptq-act-order": Case(quantized("qwen3_moe", "gptq act-order"), ranks=2),
    "awq": Case(quantized("qwen2", "awq", "_proj.weight")),
    "auto-round": Case(quantized("qwen3_5", "auto_round:auto_gptq", HYBRID)),
    "block-fp8": Case(quantized("qwen3_5", "block fp8", HYBRID)),
    "modelopt-fp8-nvfp4": Case(quantized("qwen3_moe", "modelopt mixed"), ranks=2),
    "compressed-int4": Case(quantized("mistral", "compressed int4 asymmetric")),
    "compressed-int8": Case(quantized("llama", "compressed signed bytes asymmetric")),
    "compressed-fp8": Case(quantized("granite", "compressed fp8 channel", "_proj")),
    "compressed-nvfp4": Case(quantized("qwen3", "compressed nvfp4", "_proj")),
    "compressed-mxfp4": Case(quantized("qwen3_moe", "compressed mxfp4")),
    "isq-int4-kv-fp8": Case(plain("qwen3_5_moe"), flags=("--isq", "int4", "--kv-cache-dtype", "fp8")),
    "isq-int8": Case(plain("granitemoe"), flags=("--isq", "int8")),
}
