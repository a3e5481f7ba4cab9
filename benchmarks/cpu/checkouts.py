"""Whether a change of the code made the CPU server faster or slower: two checkouts, measured in alternation.

scripts/python -m benchmarks.cpu.checkouts OLD_CHECKOUT MODEL --isq int8
"""

import argparse
from statistics import median

from benchmarks.checkout import THIS_CHECKOUT, Checkout
from benchmarks.cpu.servers import CASES, Running, running

FLAGS = "--mtp", 0, "--lookup", 0, "--cache-memory", "512MiB"


def compare(name: str, old: Running, new: Running, rounds: int) -> None:
    case, old_rates, new_rates = CASES[name], [], []
    turns = [(old, old_rates), (new, new_rates)]
    for server, _ in turns:
        server.client.measure(case.streams, 16, 4)  # to warm up
    for _ in range(rounds):
        for server, rates in turns:
            rates.append(case.rate(server.client))
        turns.reverse()  # so that neither side always goes first
    ratios = [after / before for before, after in zip(old_rates, new_rates, strict=True)]
    print(
        f"{name:16}{median(old_rates):8.1f} tokens/s before, {median(new_rates):8.1f} after: "
        f"{median(ratios):.2f}x (the rounds gave {min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("before", help="the checkout to compare this one with")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["decode", "prefill 512", "16 streams"])
    args, flags = parser.parse_known_args()  # the rest is for both servers
    before, after = Checkout(args.before), Checkout(THIS_CHECKOUT)
    arguments = "--m", args.model, *FLAGS, *flags
    with (
        running([*before.command, *arguments], before.environment) as old,
        running([*after.command, *arguments], after.environment) as new,
    ):
        before.check_ranks(old.process)
        after.check_ranks(new.process)
        for name in args.cases:
            compare(name, old, new, args.rounds)


if __name__ == "__main__":
    main()
