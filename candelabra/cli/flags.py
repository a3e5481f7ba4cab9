"""The flags that describe a server, and the settings that they make."""

import argparse
import math
from pathlib import Path
from typing import Any, get_args

from candelabra import hub
from candelabra.errors import CandelabraError
from candelabra.settings import Isq, Settings
from candelabra.units import parse_size

GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg")  # Linux, WSL2


def add_flags(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("model")
    source = model.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--w", "--weight-path", dest="folder", help="a folder with config.json and safetensors"
    )
    source.add_argument("--m", "--model", dest="model", help="a model on the Hugging Face hub, or a folder")
    model.add_argument("--isq", choices=get_args(Isq), help="quantize unquantized matrices while loading")
    model.add_argument("--yarn-scaling-factor", type=_factor, metavar="X", help="stretch the context by YaRN")

    devices = parser.add_argument_group("devices").add_argument
    devices("--d", "--devices", dest="devices", type=_ids, metavar="0,1", help="one rank for each GPU named")
    devices("--cpu", action="store_true", help="run the ranks on the CPU (the default without a GPU)")
    devices("--threads", type=_positive, metavar="N", help="for each CPU rank (default: cores / ranks)")
    kernels = ["auto", "avx512", "avx2", "portable", "reference"]
    devices("--cpu-kernels", choices=kernels, default="auto", help="default: the fastest that can run")
    devices("--disable-cuda-graph", action="store_true", help="launch a GPU's decode kernels one by one")
    dtypes = ["auto", "bfloat16", "float16", "half"]
    devices("--dtype", choices=dtypes, default="auto", help="on a GPU (default: bfloat16 from sm_80 on)")
    devices("--gpu-memory-utilization", type=_share, metavar="X", help="of each card to use (default: 0.9)")

    engine = parser.add_argument_group("engine").add_argument
    count: dict[str, Any] = {"type": _positive, "metavar": "N"}
    engine("--max-model-len", **count, help="tokens of prompt and reply (default: the model's, if that fits)")
    engine("--max-num-seqs", **count, help="sequences that run at a time; the rest wait")
    engine("--max-num-batched-tokens", **count, help="tokens in one step")
    engine("--cache-memory", type=size, metavar="SIZE", help="for each rank's cache, such as 8GiB")
    engine("--kv-cache-dtype", choices=["auto", "fp8", "fp8_e4m3"], default="auto", help="auto is 16 bits")
    engine("--prefix-cache", action="store_true", default=True, help="reuse computed prefixes (the default)")
    engine(
        "--disable-prefix-cache", dest="prefix_cache", action="store_false", help="compute every prompt anew"
    )

    server = parser.add_argument_group("server").add_argument
    server(
        "--h", "--host", dest="host", default="127.0.0.1", help="the address to bind (default: %(default)s)"
    )
    server("--p", "--port", dest="port", type=_port, default=8000, help="0 picks one (default: %(default)s)")
    server("--ui-server", action="store_true", help="serve a chat page at /")
    server("--verbose", action="store_true", help="log details, and the traceback of an unforeseen error")


def make_settings(args: argparse.Namespace) -> Settings:
    """`model` is still a hub name if that is what the user gave."""
    if args.model and hub.is_hub_name(args.model):
        model = name = args.model
    else:
        folder = hub.local_folder(args.folder or args.model or "")
        model, name = str(folder), folder.name
    cpu = args.cpu or (args.devices is None and not any(Path(driver).exists() for driver in GPU_DRIVERS))
    devices = args.devices or (0,)
    if not cpu and len(set(devices)) < len(devices):
        raise CandelabraError("--d names a GPU twice; each rank needs its own")
    if args.max_num_batched_tokens and (args.max_num_seqs or 0) > args.max_num_batched_tokens:
        raise CandelabraError(
            "--max-num-batched-tokens must be at least --max-num-seqs: each decodes a token"
        )
    return Settings(
        model=model,
        name=name,
        devices=devices,
        cpu=cpu,
        threads=args.threads,
        kernels=args.cpu_kernels,
        cuda_graph=not args.disable_cuda_graph,
        dtype={"auto": None, "half": "float16"}.get(args.dtype, args.dtype),
        gpu_memory_utilization=args.gpu_memory_utilization or 0.9,
        isq=args.isq,
        fp8_cache=args.kv_cache_dtype != "auto",
        yarn_factor=args.yarn_scaling_factor,
        max_model_len=args.max_model_len,
        max_num_seqs=args.max_num_seqs,
        max_num_batched_tokens=args.max_num_batched_tokens,
        cache_memory=args.cache_memory,
        prefix_cache=args.prefix_cache,
        host=args.host,
        port=args.port,
        ui=args.ui_server,
    )


def idle_flags(settings: Settings) -> list[str]:
    """The flags that were given and have no effect on this kind of rank."""
    if settings.cpu:
        return ["--disable-cuda-graph"] * (not settings.cuda_graph)
    return ["--threads"] * bool(settings.threads) + ["--cpu-kernels"] * (settings.kernels != "auto")


def size(text: str) -> int:
    try:
        return max(1, parse_size(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _ids(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of device numbers such as 0,1")
    return tuple(map(int, parts))


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _share(text: str) -> float:
    if not 0 < _number(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0 and up to 1")
    return float(text)


def _factor(text: str) -> float:
    if not 1 <= _number(text) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not a factor from 1 to 1024")
    return float(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
