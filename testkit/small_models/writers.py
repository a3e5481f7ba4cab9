"""Round a matrix into each format's tensors. It shares no code with the readers.

A writer takes a module's name and its weight, and returns the tensors to store and the weight that they mean.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from testkit.small_models import gptq_writer
from testkit.small_models.gptq_writer import as_tensor, words

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Format(NamedTuple):
    config: dict
    write: Callable


def named(name, **tensors):
    return {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def integers(weight, bits, size, symmetric, dtype):
    """Unsigned codes [N, K], zero points and scales [N, groups], and their meaning."""
    groups, top = weight.unflatten(1, (-1, size or weight.shape[1])), 2**bits - 1
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).to(dtype)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    return codes.flatten(1), zeros, scales, ((codes - zeros[..., None]) * scales[..., None]).flatten(1)


def awq(name, weight, symmetric=False):
    def shuffled(fields):  # [N, X] -> [X, N / 8]
        return as_tensor(words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4))

    codes, zeros, scales, meant = integers(weight, 4, 64, symmetric, torch.float16)
    return named(name, qweight=shuffled(codes), qzeros=shuffled(zeros), scales=scales.T), meant


def auto_round(name, weight, layout, bits=4, sym=True):
    config = {"bits": bits, "group_size": 128, "sym": sym, "checkpoint_format": layout}
    tensors, meant = gptq_writer.write(name, weight, config)
    del tensors[f"{name}.g_idx"]
    return tensors, meant


def packed(name, weight, bits, size, symmetric=True, act_order=False):
    order = torch.randperm(weight.shape[1]) if act_order else torch.arange(weight.shape[1])
    codes, zeros, scales, meant = integers(weight[:, order], bits, size, symmetric, torch.bfloat16)
    place = order.argsort()
    tensors = named(name, weight_packed=as_tensor(words(codes[:, place], bits)), weight_scale=scales)
    tensors |= named(name, weight_shape=torch.tensor(weight.shape))
    if not symmetric:
        tensors |= named(name, weight_zero_point=as_tensor(words(zeros.T, bits).T))
    if act_order:
        tensors |= named(name, weight_g_idx=(place // size).int())
    return tensors, meant[:, place]


def signed_bytes(name, weight, symmetric=True):
    codes, zeros, scales, meant = integers(weight, 8, 0, symmetric, torch.float32)
    tensors = named(name, weight=(codes - 128).to(torch.int8), weight_scale=scales)
    return tensors | ({} if symmetric else named(name, weight_zero_point=(zeros - 128).to(torch.int8))), meant


def fp8(name, weight, block, suffix="weight_scale", dtype=torch.float32, scalar=None):
    """A side of 0 in `block` is the whole matrix's. `scalar` is the shape of a lone scale."""
    height, width = (side or whole for side, whole in zip(block, weight.shape, strict=True))
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    scales = (largest / 448).to(dtype)
    spread = torch.kron(scales.float(), torch.ones(height, width))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).clamp(-448, 448).to(E4M3)
    tensors = named(name, weight=codes, **{suffix: scales if scalar is None else scales.view(scalar)})
    return tensors | (
        {} if scalar is None else named(name, input_scale=torch.rand(scalar))
    ), codes.float() * spread


def e2m1(weight, steps):  # [N, K], [N, groups] -> bytes [N, K / 2] and their meaning
    steps = steps.repeat_interleave(weight.shape[1] // steps.shape[1], 1)
    sizes = torch.bucketize((weight / steps).abs(), (E2M1[1:] + E2M1[:-1]) / 2)
    fields = sizes + 8 * (weight < 0)
    return (fields[:, ::2] + 16 * fields[:, 1::2]).to(torch.uint8), E2M1[sizes] * weight.sign() * steps


def nvfp4(name, weight, modelopt):
    overall = weight.abs().max() / (6 * 448)
    scales = (weight.abs().unflatten(1, (-1, 16)).amax(-1) / 6 / overall).clamp(2**-9, 448).to(E4M3)
    data, meant = e2m1(weight, scales.float() * overall)
    if modelopt:
        tensors = named(name, weight=data, weight_scale_2=overall, input_scale=torch.rand(()))
    else:
        tensors = named(name, weight_packed=data, weight_global_scale=1 / overall[None])
        tensors |= named(name, input_global_scale=torch.rand(1))
    return tensors | named(name, weight_scale=scales), meant


def mxfp4(name, weight):
    exponents = weight.abs().unflatten(1, (-1, 32)).amax(-1).log2().floor() - 2
    data, meant = e2m1(weight, 2**exponents)
    return named(name, weight_packed=data, weight_scale=(exponents + 127).to(torch.uint8)), meant


def modelopt_mixed(name, weight):
    """As nvidia/Qwen3.6-27B-NVFP4: the mixers in FP8, the MLPs and the head in NVFP4."""
    return fp8(name, weight, (0, 0), scalar=()) if "attn" in name else nvfp4(name, weight, modelopt=True)


def gptq(**settings):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True} | settings
    return Format(config, partial(gptq_writer.write, config=config))


def rounded(packing, write, **settings):
    config = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}
    return Format(config | {"packing_format": packing} | settings, write)


def compressed(write, *arguments, **options):
    return Format({"quant_method": "compressed-tensors"}, lambda *both: write(*both, *arguments, **options))


BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FORMATS = {
    "gptq": gptq(),
    "gptq 8 bit": gptq(bits=8),
    "gptq v2": gptq(checkpoint_format="gptq_v2"),
    "gptq asymmetric": gptq(sym=False),
    "gptq asymmetric v2": gptq(sym=False, checkpoint_format="gptq_v2"),
    "gptq asymmetric 8 bit": gptq(sym=False, bits=8),
    "gptq act-order": gptq(desc_act=True, sym=False),
    "gptq one group": gptq(group_size=-1, sym=False),
    "gptq groups of 16": gptq(group_size=16),
    "gptq short last group": gptq(group_size=128, sym=False),
    "gptq act-order, short last group": gptq(group_size=128, desc_act=True, bits=8),
    "auto_round:auto_gptq": rounded("auto_round:auto_gptq", partial(auto_round, layout="gptq")),
    "auto_round:auto_gptq asymmetric": rounded(
        "auto_round:auto_gptq", partial(auto_round, layout="gptq", sym=False), sym=False
    ),
    "auto_round asymmetric": rounded(
        "auto_round", partial(auto_round, layout="gptq_v2", sym=False), sym=False
    ),
    "auto_round:gptqmodel": rounded(
        "auto_round:gptqmodel", gptq(sym=False, checkpoint_format="gptq_v2", group_size=128).write, sym=False
    ),
    "auto_round:auto_awq": rounded("auto_round:auto_awq", partial(awq, symmetric=True), group_size=64),
    "auto_round:llm_compressor": rounded("auto_round:llm_compressor", partial(packed, bits=4, size=64)),
    "awq": Format({"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": 64}, awq),
    "block fp8": Format(
        BLOCK_FP8, partial(fp8, block=(128, 128), suffix="weight_scale_inv", dtype=torch.bfloat16)
    ),
    "block fp8, fp32 scales": Format(
        BLOCK_FP8 | {"weight_block_size": [64, 128]}, partial(fp8, block=(64, 128), suffix="weight_scale_inv")
    ),
    "modelopt fp8": Format({"quant_method": "modelopt"}, partial(fp8, block=(0, 0), scalar=())),
    "modelopt nvfp4": Format({"quant_method": "modelopt"}, partial(nvfp4, modelopt=True)),
    "modelopt mixed": Format({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, modelopt_mixed),
    "compressed int4": compressed(packed, 4, 32),
    "compressed int4 asymmetric": compressed(packed, 4, 64, symmetric=False),
    "compressed int4 act-order": compressed(packed, 4, 64, act_order=True),
    "compressed int8": compressed(packed, 8, 0, symmetric=False),
    "compressed signed bytes": compressed(signed_bytes),
    "compressed signed bytes asymmetric": compressed(signed_bytes, symmetric=False),
    "compressed fp8 tensor": compressed(fp8, (0, 0), scalar=(1,)),
    "compressed fp8 channel": compressed(fp8, (1, 0), dtype=torch.bfloat16),
    "compressed fp8 block": compressed(fp8, (128, 128), dtype=torch.bfloat16),
    "compressed nvfp4": compressed(nvfp4, modelopt=False),
    "compressed mxfp4": compressed(mxfp4),
}
