"""Time whole steps of the full-size models, and each op in them, against a copy and against torch.

An op is timed over all the layers that have it, so that its weights never come from the card's cache.
"""

from collections import defaultdict
from functools import partial

import torch

from benchmarks.gpu import torch_ops
from benchmarks.gpu.clock import REHEARSING, open_platform, seconds
from candelabra.check_report import announce, verdict
from candelabra.daemon.timing import show_time
from candelabra.daemon.tuning.options import OPTIONS
from candelabra.limits import MAX_LOGIT_BIAS, MAX_LOGPROBS
from candelabra.ops.cuda.trace import trace
from candelabra.ops.cuda.tuning import Tuning
from candelabra.ops.operands import Picks, SamplingTables
from candelabra.ops.reference.random_inputs import on
from testkit.configs.sizes import SMALL
from testkit.full_size_models import MODELS, Steps, generate
from testkit.launches import OTHER_TUNINGS

CONTEXT, BATCH = (24, 2) if REHEARSING else (2048, 16)


def copy_bandwidth(ops):
    """Bytes read and written in a second."""
    source, target = (ops.empty([1 << (18 if REHEARSING else 28)], torch.int32) for _ in range(2))
    return 2 * source.nbytes / seconds(lambda: target.copy_(source))


def sampler(ops, vocab):
    ints = partial(torch.zeros, dtype=torch.int32)
    tables = SamplingTables(
        floats=torch.tensor([[1, 0.95, 0, 0, 0, 1]] * 2),
        ints=torch.tensor([[0, 20, -1, 0]] * 2),
        bias_tokens=ints(2, MAX_LOGIT_BIAS),
        bias_values=torch.zeros(2, MAX_LOGIT_BIAS),
        seen=ints(2, vocab),
        last_tokens=ints(2),
    )
    answers = ints(1, 1 + MAX_LOGPROBS), torch.zeros(1, 1 + MAX_LOGPROBS)
    picks = Picks(ints(1) + 1, ints(1), ints(1) - 1, *answers)
    operands = ops.upload(3 * torch.randn(1, vocab)), range(vocab), on(ops, tables), on(ops, picks)
    return lambda: ops.sample_top_k(*operands)


def calls_in(ops, program):
    """The arguments of each op that the program calls, by op and label."""
    by_label = defaultdict(list)
    with trace(ops) as calls:
        program()
    for op, arguments, _ in calls:
        widths = f" {arguments[1].shape[1]} to {arguments[0].shape[1]}" if op.endswith("linear") else ""
        by_label[op, op + widths].append(arguments)
    return by_label


def bytes_moved(op, arguments):
    """The least that the op must read and write for one decoded token. Activations do not count."""

    def size(*matrices):
        parts = [part for matrix in matrices for part in matrix]
        return sum(value.nbytes for part in parts for value in vars(part).values() if torch.is_tensor(value))

    def mlp_size(mlp):
        return size(mlp.gate_up, mlp.down) if mlp else 0

    match op, arguments:
        case "linear" | "add_norm_linear", (*_, matrix):
            return size(matrix)
        case "add_norm_mlp", (*_, mlp):
            return mlp_size(mlp)
        case "add_norm_moe", (_, _, _, moe):
            return size(moe.router) + mlp_size(moe.shared) + mlp_size(moe.experts) * moe.top_k // moe.count
        case "attention", (_, _, layer, cache, _):
            return 2 * CONTEXT * layer.kv_heads * layer.dim * cache.element_size()
        case "delta_net", (_, _, _, _, state, _):
            return 2 * state[0].nbytes
    return 0


def timing(duration, moved, bandwidth):
    rate = moved / duration
    return {"time": show_time(duration)} | (
        {"GB/s": f"{rate / 1e9:.0f}", "of copy": f"{rate / bandwidth:.0%}"} if moved else {}
    )


def time_ops(ops, label, calls, decoding, bandwidth):
    for (op, name), each in calls.items():

        def all_layers(op=op, each=each):
            for arguments in each:
                getattr(ops, op)(*arguments)

        duration = seconds(ops.record(all_layers) if decoding else all_layers) / len(each)
        cells = timing(duration, bytes_moved(op, each[0]) * decoding, bandwidth)
        if theirs := torch_ops.seconds_for(ops, op, each[0], CONTEXT):
            cells["torch's time"] = show_time(theirs)
        announce("timed", f"{label}: {name}, each of {len(each)}", cells)


def time_candidates(ops, label, steps, program, moved, bandwidth):
    """The same step with each optional path alone."""
    options = (option.applied_to(Tuning()) for option in OPTIONS if option.tokens == 1)
    for ops.tuning in *(each for each in options if ops.gpu.arch >= 90 or not each.overlap), *OTHER_TUNINGS:
        steps.compile(program)
        finite, duration = program().isfinite().all(), seconds(ops.record(program))
        changes = (f"{k}={v}" for k, v in ops.tuning._asdict().items() if v != getattr(Tuning(), k))
        announce(verdict(finite), f"{label}, with {' '.join(changes)}", timing(duration, moved, bandwidth))
    ops.tuning = Tuning()


def time_model(ops, name, bandwidth):
    model = generate(name, ops, **SMALL if REHEARSING else {})
    steps = Steps(model, BATCH, CONTEXT)
    programs = {
        f"prefill of {CONTEXT}": steps.program(steps.batch(1, 0, CONTEXT)),
        f"decode of {BATCH} at {CONTEXT}": steps.program(steps.batch(BATCH, CONTEXT - 1, 1)),
        f"decode of 1 at {CONTEXT}": steps.program(steps.batch(1, CONTEXT - 1, 1)),
    }
    sample = sampler(ops, model.config.vocab)
    steps.compile(*programs.values(), sample)
    for what, program in programs.items():
        label, decoding, single = (
            f"{name}, {what}",
            what.startswith("decode"),
            what.startswith("decode of 1 "),
        )
        finite = program().isfinite().all()
        calls = calls_in(ops, program)
        moved = sum(bytes_moved(op, arguments) for (op, _), each in calls.items() for arguments in each)
        duration = seconds(ops.record(program) if decoding else program)
        announce(verdict(finite), f"{label}, with finite logits", timing(duration, moved * single, bandwidth))
        if single:
            time_candidates(ops, label, steps, program, moved, bandwidth)
        if single or not decoding:
            time_ops(ops, label, calls, decoding, bandwidth)
    time_ops(ops, f"{name}, top-k 20 and top-p 0.95", calls_in(ops, sample), True, bandwidth)


def main():
    ops = open_platform().ops
    bandwidth = copy_bandwidth(ops)
    announce("timed", f"copy on {ops.description}", {"GB/s": f"{bandwidth / 1e9:.0f}"})
    for name in MODELS:
        try:
            time_model(ops, name, bandwidth)
        except torch.OutOfMemoryError:
            announce("skipped", f"{name}: it does not fit on this card")


if __name__ == "__main__":
    main()
