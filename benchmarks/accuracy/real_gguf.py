"""Serve a real model as llama.cpp quantized it, and compare with transformers holding that file's values.

Make PLAIN with `convert_hf_to_gguf.py --outtype bf16`, and QUANTIZED from it with `llama-quantize`. The
oracle takes 4 bytes for each parameter.
"""

import argparse
from pathlib import Path

import torch
import transformers

from testkit.server import accuracy
from testkit.server.process import ranks_flag, serve
from testkit.small_models.gguf_oracle import put_dequantized


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="the checkpoint that was converted: a name on the hub, or a folder")
    parser.add_argument("plain", type=Path)
    parser.add_argument("quantized", type=Path)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    options, server_flags = parser.parse_known_args()

    results = []
    for ranks in options.ranks:
        with serve(options.quantized, *ranks_flag(ranks), "--max-model-len", 512, *server_flags) as server:
            results.append(accuracy.run(server, accuracy.TEXT))
    tokens = transformers.AutoTokenizer.from_pretrained(options.source).encode(accuracy.TEXT)
    assert all(result.tokens[: result.prompt_length] == tokens for result in results)

    oracle = transformers.AutoModelForCausalLM.from_pretrained(options.source, dtype=torch.float32)
    print(f"against the unquantized model: mean logprob error {max(results[0].errors(oracle)):.4f}")
    types = put_dequantized([each.data for each in oracle.parameters()], options.plain, options.quantized)
    for ranks, result in zip(options.ranks, results, strict=True):
        accuracy.check(result, oracle, f"{', '.join(sorted(types))} on {ranks} ranks")


if __name__ == "__main__":
    main()
