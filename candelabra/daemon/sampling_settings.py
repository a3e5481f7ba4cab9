"""Put a request's sampling settings in its row of the device's tables, for the sampler or a drafter."""

import torch
from torch import Tensor

from candelabra.comm.messages import Sampling
from candelabra.models.decoder import Decoder
from candelabra.ops.operands import SamplingTables


def write_settings(model: Decoder, tables: SamplingTables, row: int, s: Sampling) -> None:
    penalties = s.presence_penalty, s.frequency_penalty, s.repetition_penalty
    entries: list[tuple[Tensor, list[float]]] = [
        (tables.floats, [s.temperature, s.top_p, s.min_p, *penalties]),
        (tables.ints, [s.seed, s.top_k, -1 if s.logprobs is None else s.logprobs, len(s.logit_bias)]),
        (tables.bias_tokens, list(s.logit_bias)),
        (tables.bias_values, list(s.logit_bias.values())),
    ]
    for table, values in entries:
        if values:
            model.ops.write(table[row, : len(values)], torch.tensor(values, dtype=table.dtype))
