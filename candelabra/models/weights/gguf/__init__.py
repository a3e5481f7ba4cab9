"""From a GGUF file's tensors to the matrices that layers ask for.

`layout` says where each of transformers' tensors lies after llama.cpp's converter has renamed, fused and
reordered them. `block_types` turns ggml's blocks into the one weight form. `Encoded` does that for a rank's
shard alone, and `GgufWeights` is the `WeightSource` made of these.
"""
