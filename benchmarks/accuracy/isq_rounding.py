"""The squared weight error of --isq with one of ggml's names, as a share of llama.cpp's for that type.

llama-quantize --pure model-BF16.gguf model-Q4_K.gguf Q4_K
python -m benchmarks.accuracy.isq_rounding model-BF16.gguf model-Q4_K.gguf
"""

import argparse
from collections import defaultdict

import gguf
import torch

from candelabra.models.weights.isq.recipe import GGML_TYPES
from candelabra.models.weights.isq.rounding import quantize
from candelabra.ops.weight import Weight

ROWS = 2048  # of each matrix or stack, since the gguf package unpacks slowly


def first_rows(tensor):
    data = tensor.data.reshape(-1, tensor.data.shape[-1])[:ROWS]
    return torch.tensor(gguf.dequantize(data, tensor.tensor_type))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="a GGUF file of 16-bit weights")
    parser.add_argument("quantized", nargs="+", help="what llama-quantize made of it")
    args = parser.parse_args()
    sources = {tensor.name: tensor for tensor in gguf.GGUFReader(args.source).tensors}
    shares = defaultdict(list)
    for path in args.quantized:
        for tensor in gguf.GGUFReader(path).tensors:
            name = tensor.tensor_type.name.lower().replace("_k", "k")
            if name in GGML_TYPES:
                exact = first_rows(sources[tensor.name])
                ours = quantize(Weight("plain", exact), GGML_TYPES[name]).dequantize()
                shares[name].append(float((ours.dist(exact) / first_rows(tensor).dist(exact)) ** 2))
    print("| --isq | matrices | mean share | largest share |\n" + "| --- " * 4 + "|")
    for name, each in shares.items():
        print(f"| {name} | {len(each)} | {sum(each) / len(each):.2f} | {max(each):.2f} |")


if __name__ == "__main__":
    main()
