"""vLLM's flags, so that its command lines work with the program's name changed.

Those that we spell the same way, such as --port and --max-model-len, are among our own flags.
"""

import argparse
import logging
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from candelabra import logs
from candelabra.cli import values
from candelabra.errors import CandelabraError
from candelabra.limits import PAGE

log = logging.getLogger("candelabra")
Changes = dict[str, Any]  # to the values of our own flags


class Flag(NamedTuple):
    """One of vLLM's flags. `read` turns its value into changes to our own flags."""

    read: Callable[[Any], Changes | None]  # None: it means nothing here
    nargs: int | None = None  # None is one value


def switch(**changes: Any) -> Flag:
    return Flag(lambda _: changes, nargs=0)


def one_of(choices: Mapping[str, Changes | None], why: str = "") -> Flag:
    def read(text: str) -> Changes | None:
        if text not in choices:
            raise ArgumentTypeError(f"{text!r} cannot be honoured, only {', '.join(choices)}{why}")
        return choices[text]

    return Flag(read)


def refused(why: str) -> Flag:
    def read(_: object) -> Changes:
        raise ArgumentTypeError(why)

    return Flag(read, nargs=0)


def _speculation(text: str) -> Changes:
    config = values.json_object(text)
    method, count = str(config.get("method")), values.drafts(str(config.get("num_speculative_tokens", 1)))
    if method.endswith("mtp"):
        return {"mtp": count}
    if method == "ngram":
        return {"mtp": 0, "lookup": count}
    raise ArgumentTypeError(f"the method {method!r} cannot be honoured, only mtp and ngram")


def _media_limits(text: str) -> Changes:
    """No video or audio is taken, which is within any limit."""
    if "=" in text:
        limits = {
            kind.strip(): count.strip() for kind, _, count in (p.partition("=") for p in text.split(","))
        }
    else:
        limits = values.json_object(text)
    if unknown := limits.keys() - {"image", "video", "audio"}:
        raise ArgumentTypeError(f"{min(unknown)!r} is not image, video or audio")
    images: Any = limits.get("image")
    images = images.get("count") if isinstance(images, dict) else images
    return {} if images is None else {"max_images": values.whole(str(images))}


def _processor(text: str) -> Changes:
    settings = values.json_object(text)
    if settings.keys() != {"max_pixels"}:
        raise ArgumentTypeError(f"{text!r} cannot be honoured, only max_pixels")
    return {"max_pixels": values.positive(str(settings["max_pixels"]))}


IGNORED, IGNORED_SWITCH = Flag(lambda _: None), Flag(lambda _: None, nargs=0)
TOOL_PARSERS = {
    "qwen3_coder": "qwen_xml",
    "qwen3_xml": "qwen_xml",
    "hermes": "hermes",
    "granite": "granite",
    "llama3_json": "llama",
    "mistral": "mistral",
}
FORMATS = (
    *("gptq", "gptq_marlin", "moe_wna16", "awq", "awq_marlin", "auto-round", "inc", "fp8", "mxfp4"),
    *("modelopt", "modelopt_fp4", "modelopt_mixed", "compressed-tensors"),
)
FLAGS = {
    "--tensor-parallel-size -tp": Flag(lambda text: {"ranks": values.positive(text)}),
    "--quantization -q": one_of({name: {"quantized": name} for name in FORMATS}),
    "--block-size": one_of({str(PAGE): {}}, ": prefixes are reused to the token, so leave the flag out"),
    "--enable-prefix-caching": switch(prefix_cache=True),
    "--no-enable-prefix-caching": switch(prefix_cache=False),
    "--enable-chunked-prefill": switch(),
    "--no-enable-chunked-prefill": refused(
        "prefill is always chunked: raise --max-num-batched-tokens instead"
    ),
    "--scheduling-policy": one_of({"priority": {}, "fcfs": None}),  # `priority` is always honoured
    "--enforce-eager": switch(disable_cuda_graph=True),
    "--speculative-config": Flag(_speculation),
    "--enable-auto-tool-choice": switch(),
    "--tool-call-parser": one_of({name: {"tool_format": form} for name, form in TOOL_PARSERS.items()}),
    "--reasoning-parser": one_of({"qwen3": {}, "deepseek_r1": {}}),
    "--limit-mm-per-prompt": Flag(_media_limits),
    "--language-model-only": switch(text_only=True),
    "--mm-processor-kwargs": Flag(_processor),
    "--pipeline-parallel-size -pp": one_of({"1": None}, ": use --tensor-parallel-size"),
    "--data-parallel-size -dp": one_of({"1": None}, ": use --tensor-parallel-size"),
    "--disable-access-log-for-endpoints": Flag(
        lambda text: {"unlogged_paths": tuple(path.strip() for path in text.split(","))}
    ),
    "--disable-uvicorn-access-log": switch(log_requests=False),
    "--uvicorn-log-level": one_of(
        dict.fromkeys(("trace", "debug", "info"), Changes())
        | dict.fromkeys(("warning", "error", "critical"), Changes(log_requests=False))
    ),
    "--disable-log-stats": switch(log_stats=False),
    "--logging-config.formatter": one_of({form: {"log_format": form} for form in logs.FORMATS}),
    "--enable-request-id-headers": switch(),
    # These say whether vLLM logs prompts, and how much of each.
    "--disable-log-requests --no-enable-log-requests": switch(),
    "--enable-log-requests": IGNORED_SWITCH,
    "--max-log-len": IGNORED,
    "--trust-remote-code": IGNORED_SWITCH,
    "--attention-backend": IGNORED,
    "--load-format": IGNORED,
    "--moe-backend": IGNORED,
    "--data-parallel-rpc-port": IGNORED,
    "--no-use-tqdm-on-load": IGNORED_SWITCH,
}


class Translate(argparse.Action):
    """Applies a `Flag`, which argparse holds as `const`."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        try:
            changes = self.const.read(value)
        except ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        vars(args).update({"ignored": (*args.ignored, flag)} if changes is None else changes)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(ignored=(), ranks=None, quantized=None, tool_format=None)
    parser.set_defaults(max_images=None, max_pixels=None, text_only=False)
    parser.set_defaults(unlogged_paths=(), log_requests=True, log_stats=True)
    group = parser.add_argument_group("vLLM's flags", "These are understood too.")
    for names, flag in FLAGS.items():
        how: dict[str, Any] = {"nargs": flag.nargs, "const": flag, "default": argparse.SUPPRESS}
        group.add_argument(*names.split(), action=Translate, metavar="X", **how)


def finish(args: argparse.Namespace, read_config: Callable[[], dict[str, Any]]) -> None:
    """What takes more than one flag to decide."""
    if args.ignored:
        log.warning("these flags of vLLM's have no meaning here: %s", ", ".join(dict.fromkeys(args.ignored)))
    if args.ranks and args.devices and len(args.devices) != args.ranks:
        raise CandelabraError(f"--tensor-parallel-size is {args.ranks}, but --d names {len(args.devices)}")
    if args.quantized:  # the tensors decide the format, but vLLM also takes the flag as an order to quantize
        config = read_config()
        if "quantization_config" not in config | (config.get("text_config") or {}):
            raise CandelabraError(
                f"--quantization {args.quantized}: config.json describes no quantized checkpoint. "
                "To quantize while loading, use --isq int8 or --isq int4"
            )
