"""Count what one decode step of a full-size model does on a GPU: launches, blocks, bytes and bank conflicts.

These are counts from the emulator's model of the memory system, not speeds. One layer of each kind and the
head are emulated at their true widths with generated weights, and each layer's counts are multiplied.
For a model with an MTP head, it also counts how often a round of drafts reads the KV cache.
"""

import argparse
import sys
from pathlib import Path

from rich.console import Console
from rich.table import Table

from candelabra.errors import CandelabraError
from candelabra.models.config import read_config
from candelabra.models.specs.layer import DeltaNetSpec
from candelabra.ops.cuda.driver import SHARED_KIB
from testkit.decode_counts import Report, measure, q4_k_m, ratios
from testkit.round_counts import Round, measure_round

DRAFTS = 3
ROUND_CONTEXTS = [2048, 100_000]


def describe(report: Report) -> None:
    table = Table(
        "kernel", "launches", "MB read", "with repeats", "written", "sectors", "wavefronts", box=None
    )
    for name, counts in (report.kernels | {"step": report.total}).items():
        megabytes = (f"{size / 1e6:.2f}" for size in (counts.distinct_read, counts.read, counts.written))
        table.add_row(name, str(counts.launches), *megabytes, *(f"{ratio:.3f}" for ratio in ratios(counts)))
    Console(width=110).print(table)
    print('\n"MB read" counts a byte once in each launch.')
    print("Sectors (coalescing) and wavefronts (bank conflicts) are given over the fewest possible.\n")
    places = {
        f"a layer with {'DeltaNet' if isinstance(k.mixer, DeltaNetSpec) else 'attention'}": v
        for k, v in report.layers.items()
    }
    for place, launches in (places | {"the rest": report.others}).items():
        print(f"Blocks of the {len(launches)} launches in {place}:")
        for counts, blocks, working in launches:
            print(f"  {counts.name:17}{blocks:6}" + f", {working} with pages to read" * (working < blocks))
    least, parts = sum(report.floor.values()), (f"{n / 1e6:.0f} {name}" for name, n in report.floor.items())
    print(f"Floor: {' + '.join(parts)} = {least / 1e6:.0f} MB")
    print(f"Bytes read over the floor: {report.total.distinct_read / least:.3f}")


def describe_rounds(rounds: list[Round]) -> None:
    print(f"\nThe KV cache in a round of {DRAFTS} drafts. Every load counts, repeats too.\n")
    table = Table("context", "cache of", "MB", "MB read", "times read", box=None)
    for each in rounds:
        parts = {"the decoder": each.decoder, "the MTP layer": each.mtp, "both": each.total}
        for name, reads in parts.items():
            megabytes = (f"{size / 1e6:.1f}" for size in (reads.size, reads.read))
            table.add_row(f"{each.context:,}", name, *megabytes, f"{reads.times:.3f}")
    Console(width=110).print(table)
    print("\nEach pass of the MTP layer needs the draft of the one before, so each reads that layer's cache.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the model's config.json")
    parser.add_argument("--context", type=int, default=2048, help="tokens before this one (default 2048)")
    parser.add_argument("--arch", type=int, default=90, help="90 is sm_90 (the default)")
    parser.add_argument("--ranks", type=int, default=1, help="count the first of this many (default 1)")
    parser.add_argument(
        "--q4-k-m",
        dest="scheme",
        action="store_const",
        const=q4_k_m,
        help="with the types of such a GGUF file",
    )
    parser.add_argument(
        "--round-contexts",
        type=int,
        nargs="*",
        default=ROUND_CONTEXTS,
        metavar="N",
        help="tokens before a round of drafts (default 2048 100000)",
    )
    arguments = parser.parse_args()
    if min(arguments.context, arguments.ranks, *arguments.round_contexts) < 1:
        parser.error("--context, --round-contexts and --ranks must be positive")
    if arguments.arch not in SHARED_KIB:
        parser.error(f"--arch must be one of {', '.join(map(str, SHARED_KIB))}")
    try:
        config = read_config(arguments.folder.expanduser())
        report = measure(
            config, arguments.context, arguments.arch, ranks=arguments.ranks, scheme=arguments.scheme
        )
        contexts = arguments.round_contexts if config.mtp_layer else []
        rounds = [measure_round(config, each, DRAFTS, arguments.arch, arguments.ranks) for each in contexts]
    except CandelabraError as error:
        parser.exit(1, f"{error}\n")
    card = f"one sm_{arguments.arch} of {arguments.ranks}"
    print(f"One token after {arguments.context} on {card}, with folded norms. Counts, not speeds.\n")
    describe(report)
    if rounds:
        describe_rounds(rounds)
    misses = report.misses() + [miss for each in rounds for miss in each.misses()]
    for miss in misses:
        print(f"MISSED: {miss}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
