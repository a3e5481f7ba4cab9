"""Round a matrix to GPTQ tensors. It shares no code with the reader."""

import numpy as np
import torch


def words(fields, bits):  # packs the last axis, lowest field first
    per_word = 32 // bits
    fields = np.pad(fields.numpy().astype(np.uint32), [(0, 0), (0, -fields.shape[1] % per_word)])
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    return (fields.reshape(len(fields), -1, per_word) << shifts).sum(-1, dtype=np.uint32)


def as_tensor(array):
    return torch.from_numpy(np.ascontiguousarray(array).view(np.int32))


def write(name, weight, config):
    if weight.dim() == 3:
        stored, rounded = zip(*(write(name, expert, config) for expert in weight), strict=True)
        return {key: torch.stack([each[key] for each in stored]) for key in stored[0]}, torch.stack(rounded)
    bits, columns = config["bits"], weight.shape[1]
    size, top = config["group_size"] if config["group_size"] > 0 else columns, 2**bits - 1
    groups = torch.arange(columns) // size
    if config.get("desc_act"):
        groups = groups[torch.randperm(columns)]
    blocks = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([extreme(block, 1) for block in blocks]) for extreme in (torch.amin, torch.amax))
    if config["sym"]:  # signed scales, as AutoRound makes them
        scales = (torch.where(high > -low, high, low) / -(2 ** (bits - 1))).half()
        zeros = torch.full_like(low, 2 ** (bits - 1))
    else:
        scales = ((high - low) / top).half()
        zeros = (-low / scales).round().clamp(0, top)
        zeros[0, 0] = 0  # in v1 this borrows from the next field
    codes = ((weight.T / scales[groups]).round() + zeros[groups]).clamp(0, top)  # [K, N]
    packed_zeros = words(zeros, bits)
    if config.get("checkpoint_format") != "gptq_v2":
        packed_zeros -= words(torch.ones(1, 32 // bits), bits)
    stored = {
        f"{name}.qweight": as_tensor(words(codes.T, bits).T),
        f"{name}.qzeros": as_tensor(packed_zeros),
        f"{name}.scales": scales,
        f"{name}.g_idx": groups.int(),
    }
    return stored, ((codes - zeros[groups]) * scales[groups]).T
