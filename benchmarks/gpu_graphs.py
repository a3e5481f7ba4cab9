"""A replayed graph gives the very logits of eager launches, as tokens, positions and states move on."""

import torch

from benchmarks.gpu_bench import REHEARSING, open_platform, report, verdict
from benchmarks.gpu_models import SMALL, Steps, generate

SEQUENCES, PROMPT, REPLY = 3, 14, 4  # the reply crosses into a second page


def reply_logits(model, recorded):
    torch.manual_seed(0)
    steps = Steps(model, SEQUENCES, PROMPT + REPLY)
    batch = steps.batch(SEQUENCES, PROMPT, 1)
    prefill, decode = steps.program(steps.batch(SEQUENCES, 0, PROMPT)), steps.program(batch)
    steps.compile(prefill, decode)
    logits = prefill()  # a view of the buffer that every step fills
    step = model.ops.record(decode) if recorded else decode
    found = []
    for position in range(PROMPT, PROMPT + REPLY):
        following = steps.batch(SEQUENCES, position, 1)
        batch.tokens.copy_(following.tokens)
        batch.positions.copy_(following.positions)
        step()
        found.append(logits.to("cpu", copy=True))
    return torch.stack(found)


def main():
    ops = open_platform().ops
    model = generate("Qwen3.5-35B-A3B-GPTQ-Int4", ops, **(SMALL if REHEARSING else {"num_hidden_layers": 4}))
    eager, replayed = (reply_logits(model, recorded) for recorded in (False, True))
    alive = eager.isfinite().all() and not torch.equal(eager[0], eager[1])
    report(f"{REPLY} replayed steps equal eager ones", verdict(alive and torch.equal(eager, replayed)))


if __name__ == "__main__":
    main()
