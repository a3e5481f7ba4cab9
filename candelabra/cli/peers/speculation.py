"""vLLM's settings for speculation, as --mtp and --lookup. Any drafter gives the same replies."""

import argparse
from argparse import ArgumentTypeError

from candelabra.cli import values
from candelabra.cli.peers.flag import ALREADY_SO, IDLE, Effect, instead, refuse
from candelabra.limits import MAX_DRAFTS

FLAG = "--speculative-config"
LOOKUP_METHODS = "ngram", "[ngram]", "ngram_gpu", "suffix"


def drafting(args: argparse.Namespace) -> dict[str, Effect]:
    """The effect of the flag and its three shorthands, and of each entry that tunes vLLM's drafters."""
    short = {
        "method": args.draft_method,
        "model": args.draft_model,
        "num_speculative_tokens": args.draft_count,
    }
    config = args.speculation | {name: value for name, value in short.items() if value}
    if not config:
        return {}
    method, model, count = (config.pop(name, None) for name in short)
    try:
        effect = _drafter(str(method or model or "mtp"), values.whole(str(1 if count is None else count)))
    except ArgumentTypeError as error:
        effect = refuse(f"num_speculative_tokens: {error}")
    if effect.changes.get("mtp") and model:  # the head is then in another checkpoint, and maybe only there
        effect = _stand_in(str(model))
    effects = {FLAG: effect} | {f"{FLAG}.{name}": IDLE for name in config}
    if method := config.get("rejection_sample_method"):  # some accept drafts that the model would not write
        exact = instead("a draft counts only if the model itself picks that token")
        effects[f"{FLAG}.rejection_sample_method"] = ALREADY_SO if method == "standard" else exact
    return effects


def _drafter(method: str, count: int) -> Effect:
    most = min(count, MAX_DRAFTS)
    notice = f"a step takes at most {most} drafts, not {count}" if count > most else ""
    if method.endswith("mtp") and "/" not in method:
        return Effect({"mtp": most}, notice=notice)
    if method in LOOKUP_METHODS:
        return Effect({"mtp": 0, "lookup": most}, notice=notice)
    return _stand_in(method)


def _stand_in(drafter: str) -> Effect:
    """Our defaults, which suit our drafters better than a count that was chosen for another."""
    return instead(f"in place of {drafter}, drafts come from lookup, and from the MTP head if there is one")
