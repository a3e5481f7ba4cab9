"""Compile every variant of every CUDA kernel for every supported card. It needs no GPU.

Fails on a compile error, on more shared memory than a card has, and on a register spill in a decode kernel.
"""

import argparse
import re
import sys
import time

from rich.console import Console
from rich.table import Table

from candelabra.arithmetic import ceil_div
from candelabra.errors import CandelabraError
from candelabra.ops.cuda.compiler import Usage
from candelabra.ops.cuda.launcher import Kernel
from testkit.kernel_survey import SCOPES, check

# A card computes in its default type, but one of the newer ones also stands for fp16 on all of them.
TARGETS = ["70", "75", "80", "86", "86-fp16", "89", "90", "100", "120"]


def tabulate(results: dict[str, dict[Kernel, Usage]]) -> Table:
    """The most that any variant of each kernel uses."""
    table = Table("kernel", "variants", *(f"sm_{target}" for target in results), box=None)
    for name in sorted({kernel.name for usages in results.values() for kernel in usages}):
        variants = [[u for kernel, u in usages.items() if kernel.name == name] for usages in results.values()]
        most = (Usage(*map(max, zip(*usages, strict=True))) for usages in variants)
        cells = (
            f"{u.registers}/{ceil_div(u.shared, 1024)}" + f" +{u.spilled}" * (u.spilled > 0) for u in most
        )
        table.add_row(name, str(len(variants[0])), *cells)
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS, help=f"default: {' '.join(TARGETS)}")
    for scope, meaning in [
        ("usual", "only weights in groups of 128 and those of Q4_K_M, in half the time"),
        ("all", "every GGUF type too, alone and beside another, in over twice the time"),
    ]:
        parser.add_argument(f"--{scope}", dest="scope", action="store_const", const=scope, help=meaning)
    parser.set_defaults(scope="most")
    arguments, results, faults = parser.parse_args(), {}, []
    for target in arguments.targets:
        if not re.fullmatch(r"\d+(-fp16)?", target):
            parser.error(f"`{target}` is not a target like 86 or 86-fp16")
        started = time.process_time()
        try:
            results[target], found = check(target, SCOPES[arguments.scope])
        except CandelabraError as error:
            found = [str(error)]
        faults += [f"sm_{target}: {fault}" for fault in found]
        print(
            f"sm_{target}: {len(found)} faults, {time.process_time() - started:.0f} CPU seconds", flush=True
        )
    print("\nRegisters a thread / KiB of shared memory a block, + bytes spilled:")
    Console(width=140).print(tabulate(results))
    print(*faults, sep="\n", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
