"""Show that a change of the code leaves every reply as it was, bit for bit, on the CPU.

    scripts/python -m benchmarks.accuracy.same_replies record WORK/before --checkout OLD_CHECKOUT
    scripts/python -m benchmarks.accuracy.same_replies record WORK/after --against WORK/before

A recording is a folder with one file for each model. The models are written into `checkpoints` beside it,
and later recordings reuse them. Make both recordings on one machine, as processors round differently.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.checkout import THIS_CHECKOUT, Checkout
from testkit.server.process import HTTP, Server, ranks_flag, serve

# The limits are given, because the defaults follow the memory that happens to be free.
FLAGS = "--threads", 1, "--max-num-seqs", 4, "--max-model-len", 1024, "--cache-memory", "128MiB"


def ask(server: Server, body: dict) -> dict:
    """The tokens, logprobs and text of a reply. Counts of drafts are left out, as they follow the clock."""
    is_chat = "messages" in body
    route = "chat/completions" if is_chat else "completions"
    response = HTTP.post(f"{server.url}/v1/{route}", json=body)
    assert response.status_code == 200, response.text
    reply = response.json()
    [choice] = reply["choices"]
    if not is_chat:
        return choice | {"cached_tokens": reply["usage"]["prompt_tokens_details"]["cached_tokens"]}
    # A chat may resume from the end of an earlier reply, where the snapshot depends on the drafts. So its
    # count of cached tokens is left out too.
    for call in choice["message"].get("tool_calls") or []:
        del call["id"]  # which is random
    return choice | {"prompt_token_ids": reply["prompt_token_ids"]}


def record(recording: Path, checkout: Checkout, only: str) -> None:
    from benchmarks.accuracy.same_replies_cases import CASES, CHUNK  # here, so that `compare` starts quickly

    recording.mkdir(parents=True, exist_ok=True)
    chosen = {name: case for name, case in CASES.items() if re.search(only, name)}
    for name in chosen:  # so that a run which fails leaves no older replies to be taken for its own
        (recording / f"{name}.json").unlink(missing_ok=True)
    for name, case in chosen.items():
        folder = case.checkpoint(recording.parent / "checkpoints" / name)
        flags = *FLAGS, "--max-num-batched-tokens", CHUNK, *ranks_flag(case.ranks), *case.flags
        with serve(folder, *flags, command=checkout.command, env=checkout.environment) as server:
            checkout.check_ranks(psutil.Process(server.process.pid))
            # One at a time, so that the batches are the same in every run.
            replies = {title: ask(server, body) for title, body in case.requests.items()}
            metrics = server.metrics()
        (recording / f"{name}.json").write_text(json.dumps(replies))
        accepted, drafted = (
            int(metrics[f"vllm:spec_decode_num_{kind}_tokens_total"]) for kind in ("accepted", "draft")
        )
        print(f"{name}: {len(replies)} replies, {accepted} of {drafted} drafts accepted", flush=True)


def values_in(tree: object, place: str = "") -> Iterator[tuple[str, str]]:
    """The place and the `repr` of each value in some JSON. A `repr` shows every bit of a float."""
    if isinstance(tree, dict | list) and tree:
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from values_in(branch, f"{place}[{key!r}]")
    else:
        yield place, repr(tree)


def read(recording: Path, only: str) -> dict[str, dict[str, str]]:
    """The values of each reply, by the names of its model and its request."""
    return {
        f"{path.stem}, {title}": dict(values_in(reply))
        for path in sorted(recording.glob("*.json"))
        if re.search(only, path.stem)
        for title, reply in json.loads(path.read_text()).items()
    }


def compare(before: Path, after: Path, only: str) -> None:
    """Prints a line for each reply that differs, and exits with an error if there is one."""
    old_replies, new_replies = read(before, only), read(after, only)
    names, different = list(old_replies | new_replies), 0
    if not names:
        sys.exit(f"there are no replies in {before} or {after}")
    for name in names:
        old, new = old_replies.get(name), new_replies.get(name)
        different += old != new
        if old is None or new is None:
            print(f"{name}: missing from {before if old is None else after}")
        elif places := [place for place in old | new if old.get(place) != new.get(place)]:
            first = places[0]
            change = f"{first} was {old.get(first, 'absent')} and is {new.get(first, 'absent')}"
            print(f"{name}: {len(places)} of {len(old | new)} values differ; {change}")
    if different:
        sys.exit(f"{different} of {len(names)} replies differ")
    print(f"all {len(names)} replies are the same, in {sum(map(len, old_replies.values())):,} values")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    verbs = parser.add_subparsers(dest="verb", required=True)
    recorder = verbs.add_parser("record", help="serve each model, and keep its replies")
    recorder.add_argument("recording", type=Path)
    recorder.add_argument("--checkout", default=THIS_CHECKOUT, help="the code to serve with (default: this)")
    recorder.add_argument("--against", type=Path, help="an earlier recording, to compare with at the end")
    comparer = verbs.add_parser("compare", help="compare two recordings")
    comparer.add_argument("against", type=Path, metavar="before")
    comparer.add_argument("recording", type=Path, metavar="after")
    for verb in recorder, comparer:
        verb.add_argument("--only", default="", help="a regular expression for the models' names")
    args = parser.parse_args()
    if args.against and args.against.resolve() == args.recording.resolve():
        parser.error("the two recordings are the same folder")
    if args.verb == "record":
        record(args.recording.resolve(), Checkout(args.checkout), args.only)
    if args.against:
        compare(args.against, args.recording, args.only)


if __name__ == "__main__":
    main()
