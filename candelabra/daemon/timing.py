"""Try and time a rank's collectives and steps. All ranks make the same calls, equally often."""

import random
import time
from collections.abc import Iterator
from statistics import median

import torch

from candelabra.arithmetic import ceil_div
from candelabra.comm.collectives import Collectives
from candelabra.comm.messages import (
    LAST_SAMPLED,
    NOT_FINITE,
    SAMPLE,
    Admit,
    Advance,
    Capacity,
    Sampling,
    Step,
    WindowPages,
)
from candelabra.daemon.link import TOKEN_WIDTH, time_link
from candelabra.daemon.step.runner import Runner
from candelabra.limits import NULL, PAGE
from candelabra.ops.interface import Ops, Program

Figures = dict[str, str]

PROMPT, REPLY, STREAMS = 2048, 32, 16  # or less, where the limits are lower
SAMPLING = Sampling(top_k=20, top_p=0.95)  # as Qwen's checkpoints ask


def show_time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def try_collectives(ops: Ops, group: Collectives) -> Iterator[tuple[str, bool]]:
    x, parts = ops.empty([TOKEN_WIDTH], ops.dtype), ops.empty([group.size, TOKEN_WIDTH], torch.float32)

    def step() -> None:
        group.all_reduce(x)
        group.all_gather(parts)

    def is_right(program: Program, base: int) -> bool:
        x.fill_(base + group.rank)
        parts.zero_()[group.rank].fill_(base + group.rank)
        program()
        wanted = base + torch.arange(group.size)
        return bool((x.cpu() == wanted.sum()).all() and (parts.cpu() == wanted[:, None]).all())

    yield "eager", is_right(step, 1)
    replay = ops.record(step)
    yield "in a graph", is_right(replay, 2) & is_right(replay, 5)  # both, as the other ranks may run both


def time_all_reduce(ops: Ops, group: Collectives) -> Iterator[tuple[str, Figures]]:
    """A decode step waits for the latency of many small ones, and a prefill for the bandwidth."""
    small, large = time_link(ops, group, recorded=True)
    yield f"all-reduce of {small.nbytes >> 10} KiB in a graph", {"time": show_time(small.seconds)}
    figures = {"time": show_time(large.seconds), "GB/s": f"{large.bandwidth / 1e9:.1f}"}
    yield f"all-reduce of {large.nbytes >> 20} MiB", figures


def time_steps(runner: Runner, capacity: Capacity) -> Iterator[tuple[str, bool, Figures]]:
    """Prefill some sequences, then decode one and all. Yields what ran, and whether logits were finite."""
    # No page leaves a window here, so each sequence has the same pages in all groups.
    all_pages = min(capacity.pages, capacity.window_pages or capacity.pages)
    context = min(capacity.max_model_len, all_pages * PAGE)
    reply = min(REPLY, context // 4)
    length = min(PROMPT, capacity.max_num_batched_tokens, context - 2 * reply)
    pages = ceil_div(length + 2 * reply, PAGE)  # for each sequence
    rows = range(1, 1 + min(STREAMS, capacity.max_num_seqs, all_pages // pages))
    prompt = random.Random(0).choices(range(capacity.vocab), k=length)

    def prefill(row: int) -> Step:
        admit = Admit(row, row if capacity.slots else NULL, SAMPLING, prompt, [])
        own_pages = list(range(1 + (row - 1) * pages, 1 + row * pages))
        windows = [WindowPages(window, 0, own_pages) for window in capacity.windows]
        return Step(0, [admit], [], [], [Advance(row, 0, prompt, 0, own_pages, [SAMPLE], 0, windows)])

    durations, finite = zip(*(_run(runner, [prefill(row)]) for row in rows), strict=True)
    yield f"prefill of {length} tokens", all(finite), _figures(median(durations), length)
    for count in sorted({1, len(rows)}):
        step = Step(0, [], [], [], [Advance(row, 0, [LAST_SAMPLED], 0, [], [SAMPLE]) for row in rows[:count]])
        duration, is_finite = _run(runner, [step] * reply)
        yield (
            f"decode of {count} after {length} tokens, no drafts",
            is_finite,
            _figures(duration / reply, count),
        )


def _run(runner: Runner, steps: list[Step]) -> tuple[float, bool]:
    """Each is queued while the one before runs, as in a server."""
    started = time.perf_counter()
    pending = [runner.launch(step) for step in steps]
    tokens = [token for each in pending for token in each.result.tokens]
    return time.perf_counter() - started, NOT_FINITE not in tokens


def _figures(seconds: float, tokens: int) -> Figures:
    return {"time": show_time(seconds), "tokens/s": f"{tokens / seconds:.0f}"}
