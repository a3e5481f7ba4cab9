"""Drive each real quantizer, inside its own environment: `python -m MODULE SOURCE OUT OPTIONS_JSON`.

Each leaves a checkpoint under OUT, and in OUT/dequantized.pt what the tool itself takes each matrix to be.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

PLAIN = ["lm_head", "visual", r"mlp\.gate$", "shared_expert_gate", "in_proj_[ab]$"]


def run(quantize):
    source, out, options = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    torch.manual_seed(0)
    weights = quantize(source, str(out / "checkpoint"), **options)
    torch.save({name: weight.detach().float() for name, weight in weights.items()}, out / "dequantized.pt")


def load(source):
    multimodal = hasattr(transformers.AutoConfig.from_pretrained(source), "vision_config")
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    return auto.from_pretrained(source, dtype=torch.bfloat16)


def calibration(source, rows=4, length=128):
    from pydoc_data.topics import topics

    tokens = transformers.AutoTokenizer.from_pretrained(source).encode(topics["specialnames"][:20000])
    return [tokens[start : start + length] for start in range(0, rows * length, length)]
