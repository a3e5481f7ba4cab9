"""Each format's decode rate on the CPU, as a share of the memory bandwidth measured on the same threads.

The model is a dense decoder with the widths of Qwen3.6-27B, cut to a few layers, with generated weights.
Whole decode steps are timed, from scheduling to the sampled token, and only weights count as bytes read.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from candelabra.comm.collectives import Alone
from candelabra.daemon.platforms.host import usable_cores
from candelabra.models.config import read_config
from candelabra.models.decoder import Decoder
from candelabra.models.weights.formats.base import PLAIN, Scheme
from candelabra.models.weights.generated import Generated
from candelabra.models.weights.loader import Loader
from candelabra.ops.cpu.backend import CpuOps
from candelabra.ops.cpu.library import usable_isas
from candelabra.runtime.request import Request
from testkit.server.local_rank import Local

FORMATS = {
    "bf16": PLAIN,
    "int8, groups of 128": Scheme("int8", 128),
    "int4, groups of 128 (GPTQ, AutoRound)": Scheme("int4", 128),
    "int4 with zero points (AWQ)": Scheme("int4", 128, zeros=True),
    "int4, groups of 32 (--isq)": Scheme("int4", 32),
    "block FP8": Scheme("fp8", 128),
    "FP8, one scale": Scheme("fp8"),
    "NVFP4": Scheme("fp4", 16),
    "MXFP4": Scheme("fp4", 32),
}
CONFIG = {
    "model_type": "qwen3",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 2,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 256,
    "max_position_embeddings": 256,
}
STEPS = 16


def read_bandwidth(threads: int, isa: str) -> float:
    """Bytes a second: the best of several sums over a GiB in huge pages, by torch."""
    data, best = CpuOps(1, isa).empty([1 << 28], torch.float32).fill_(1), 0.0
    torch.set_num_threads(threads)
    for _ in range(10):
        start = time.perf_counter()
        data.sum()
        best = max(best, data.nbytes / (time.perf_counter() - start))
    torch.set_num_threads(1)
    return best


def decode_rate(config, scheme: Scheme, ops: CpuOps) -> float:
    load = Loader(config, Generated(config, "cpu", lambda module: scheme), ops)
    local, rates = Local(Decoder(load, Alone())), []
    for _ in range(6):
        start = time.perf_counter()
        local.serve(Request(prompt=[1], max_tokens=STEPS))
        rates.append(load.weight_bytes * STEPS / (time.perf_counter() - start))
    return median(rates[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--kernels", nargs="+", choices=usable_isas(), default=usable_isas()[:1])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        config = read_config(Path(folder))
    bandwidth = read_bandwidth(args.threads, args.kernels[0])
    print(f"memory bandwidth: {bandwidth / 1e9:.1f} GB/s")
    for name, scheme in FORMATS.items():
        rates = {isa: decode_rate(config, scheme, CpuOps(args.threads, isa)) for isa in args.kernels}
        shares = (f"{isa} {rate / 1e9:.1f} GB/s ({rate / bandwidth:.0%})" for isa, rate in rates.items())
        print(f"{name:40}{', '.join(shares)}", flush=True)


if __name__ == "__main__":
    main()
