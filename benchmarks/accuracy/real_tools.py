"""Serve checkpoints that the real quantizers wrote, and compare with those tools' own dequantized weights.

It installs each tool into an environment of its own (1.5 GB each). Environments and checkpoints stay in the
work folder, and a second run reuses them.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from candelabra import hub
from testkit.server import accuracy
from testkit.server.process import SMOL, ranks_flag, serve
from testkit.small_models import small

TOOLS = {
    "gptqmodel": "gptqmodel==7.6.0 transformers==5.27.1",
    "auto-round": "auto-round==0.16.1 transformers==5.27.1 pillow",
    "llm-compressor": "llmcompressor==0.15.0 compressed-tensors==0.20.1 transformers==5.21.0 pillow",
    "modelopt": "nvidia-modelopt[hf]==0.49.0 transformers==5.23.0 pillow",
}
INT4_GROUPS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64, "symmetric": False}
ATTENTION = ["*self_attn.*_proj", "*in_proj_qkv", "*in_proj_z", "*linear_attn.out_proj"]
CASES = [  # tool, model, what it writes, the tool's options
    ("gptqmodel", "moe", "int4 act-order", {"bits": 4, "group_size": 64, "desc_act": True, "sym": False}),
    (
        "gptqmodel",
        "moe",
        "int8 v2",
        {"bits": 8, "group_size": -1, "sym": False, "format": "gptq_v2", "act_group_aware": False},
    ),
    ("auto-round", "moe", "auto_round", {"format": "auto_round", "scheme": "W4A16"}),
    ("auto-round", "moe", "auto_round int8", {"format": "auto_round", "scheme": "W8A16"}),
    ("auto-round", "moe", "GPTQ asymmetric", {"format": "auto_gptq", "scheme": "W4A16", "sym": False}),
    ("auto-round", "moe", "AWQ asymmetric", {"format": "auto_awq", "scheme": "W4A16", "sym": False}),
    ("auto-round", "moe", "block FP8", {"format": "fp8", "scheme": "FP8_BLOCK"}),
    ("auto-round", "smol", "GPTQ short last group", {"format": "auto_gptq", "scheme": "W4A16"}),
    ("llm-compressor", "moe", "W4A16", {"scheme": "W4A16"}),
    ("llm-compressor", "moe", "W8A16", {"scheme": "W8A16"}),
    ("llm-compressor", "moe", "W8A8", {"scheme": "W8A8"}),
    ("llm-compressor", "moe", "FP8_DYNAMIC", {"scheme": "FP8_DYNAMIC"}),
    ("llm-compressor", "moe", "FP8_BLOCK", {"scheme": "FP8_BLOCK"}),
    ("llm-compressor", "moe", "NVFP4", {"scheme": "NVFP4"}),
    ("llm-compressor", "moe", "MXFP4A16", {"scheme": "MXFP4A16"}),
    (
        "llm-compressor",
        "smol",
        "int4 asymmetric",
        {"config_groups": {"all": {"targets": ["Linear"], "weights": INT4_GROUPS}}},
    ),
    ("modelopt", "moe", "FP8", {"recipe": "FP8_DEFAULT_CFG"}),
    ("modelopt", "moe", "NVFP4 and FP8", {"recipe": "NVFP4_DEFAULT_CFG", "fp8": ATTENTION}),
    ("modelopt", "smol", "NVFP4", {"recipe": "NVFP4_DEFAULT_CFG"}),
]


def install(folder, packages, torch_pin):
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for more in [], packages.split():  # torch goes first, or a tool would choose its own
            subprocess.run(
                [python, "-m", "pip", "install", "-q", "--no-compile", torch_pin, *more], check=True
            )
        (folder / "installed").touch()
    return python


def source_model(name, work):
    if name == "smol":
        return hub.download(SMOL)
    folder = work / name
    if not (folder / "preprocessor_config.json").exists():
        small.plain(folder, "qwen3_5_moe")
        tokenizer = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    return folder


def quantize(python, tool, source, out, options):
    if not (out / "dequantized.pt").exists():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        module = f"benchmarks.accuracy.quantizers.with_{tool.replace('-', '_')}"
        with (out / "log").open("w") as log:
            command = [python, "-m", module, source, out, json.dumps(options)]
            environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
            done = subprocess.run(command, cwd=out, env=environment, stdout=log, stderr=log)
        assert done.returncode == 0, f"{tool} failed: see {out / 'log'}"
    [config] = (out / "checkpoint").rglob("config.json")
    if not (config.parent / "tokenizer.json").exists():  # ModelOpt leaves that to its caller
        shutil.copy(source / "tokenizer.json", config.parent)
    return config.parent


def reference(source, checkpoint, dequantized):
    """The checkpoint in transformers, with each quantized matrix replaced by the tool's reading of it."""
    saved = {name: t for path in checkpoint.glob("*.safetensors") for name, t in load_file(path).items()}
    quantized = {
        name.rpartition(".")[0] for name in saved if name.endswith((".scales", "scale", "scale_inv"))
    }
    assert quantized
    tensors = {name: t for name, t in saved.items() if name.rpartition(".")[0] not in quantized}
    tensors |= {f"{name}.weight": dequantized[name] for name in quantized}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(source / "config.json", folder)
        save_file(
            {name: t.float().contiguous() for name, t in tensors.items()}, Path(folder, "model.safetensors")
        )
        return small.load_oracle(folder)


def measure(source, checkpoint, oracle, prompt, flags):
    """The errors on 1 and 2 ranks, then the error that the unquantized model would have."""
    errors = []
    for ranks in 1, 2:
        with serve(checkpoint, *ranks_flag(ranks), *flags) as server:
            result = accuracy.run(server, prompt)
        errors.append(max(result.errors(oracle)))
    return *errors, max(result.errors(small.load_oracle(source)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the environments and the checkpoints")
    parser.add_argument("--torch", default="torch==2.13.0", help="what pip installs as torch")
    parser.add_argument("--only", default="", help="a regular expression for 'tool model format'")
    args, server_flags = parser.parse_known_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    print(
        "| tool | model | format | 1 rank | 2 ranks | against the unquantized model |\n" + "| --- " * 6 + "|"
    )
    work, failed = args.work.absolute(), False
    for tool, model, title, options in CASES:
        if not re.search(args.only, f"{tool} {model} {title}"):
            continue
        python = install(work / tool / "venv", TOOLS[tool], args.torch)
        source, out = source_model(model, work), work / tool / f"{model}-{title.replace(' ', '-')}"
        try:
            checkpoint = quantize(python, tool, source, out, options)
            oracle = reference(source, checkpoint, torch.load(out / "dequantized.pt"))
            prompt = accuracy.TEXT if model == "smol" else accuracy.random_prompt(110)
            errors = measure(source, checkpoint, oracle, prompt, server_flags)
            failed |= max(errors[:2]) >= accuracy.BOUND
            cells = " | ".join(f"{error:.3f}" for error in errors)
        except AssertionError as error:
            failed, cells = True, str(error)
        print(f"| {tool} | {model} | {title} | {cells} |", flush=True)
    sys.exit(f"FAILED: every error must be under {accuracy.BOUND}" if failed else 0)


if __name__ == "__main__":
    main()
