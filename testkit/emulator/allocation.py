"""Let registers share storage when their lives do not overlap.

PTX takes a new register for nearly every result. Stored apart, those of one block overflow the CPU's cache.
"""

from collections import defaultdict
from itertools import pairwise

from testkit.emulator.ptx import SPECIAL, Register

SLOT = 128  # bytes: 32 lanes of 32 bits


def allocate(operations, labels):
    """Each register's byte offset, and the bytes that a warp needs."""
    offsets = {register: index * SLOT for index, register in enumerate(SPECIAL.values())}
    size, free = len(offsets) * SLOT, {False: [], True: []}
    births, deaths = defaultdict(list), defaultdict(list)
    for register, (first, last) in _lives(operations, labels).items():
        if register not in offsets:
            births[first].append(register)
            deaths[last].append(register)
    for position in range(len(operations)):
        for register in births[position]:
            if free[register.wide]:
                offsets[register] = free[register.wide].pop()
            else:
                offsets[register] = size
                size += SLOT * (1 + register.wide)
        for register in deaths[position]:
            free[register.wide].append(offsets[register])
    return offsets, size


def _lives(operations, labels):
    """The first and last position at which each register's value matters."""
    cuts = {0, len(operations), *labels.values()}
    cuts |= {index + 1 for index, op in enumerate(operations) if op.handler in ("branch", "exit_thread")}
    ends = dict(pairwise(sorted(cuts)))  # of basic blocks, by their start
    first, last, needs, defines, successors = {}, {}, {}, {}, {}
    for start, end in ends.items():
        needed, defined = needs[start], defines[start] = set(), set()
        for position, op in enumerate(operations[start:end], start):
            reads = [given for given in (*op.inputs, op.guard) if isinstance(given, Register)]
            needed.update(register for register in reads if register not in defined)
            if not op.guard:  # a guarded write may leave the old value
                defined.update(op.outputs)
            for register in reads + op.outputs:
                first.setdefault(register, position)
                last[register] = position
        falls_through = op.guard or op.handler not in ("branch", "exit_thread")
        successors[start] = [end] * bool(falls_through) + ([labels[op.target]] if op.target else [])

    changed = True
    while changed:
        changed = False
        for start in reversed(ends):
            before = len(needs[start])
            for successor in successors[start]:
                needs[start] |= needs[successor] - defines[start]
            changed |= len(needs[start]) > before

    # Only a backward branch can make a value matter outside the stretch between its mentions.
    for start, end in ends.items():
        for successor in successors[start]:
            for register in needs[successor] if successor <= start else ():
                first[register] = min(first[register], successor)
                last[register] = max(last[register], end - 1)
    return {register: (first[register], last[register]) for register in first}
