"""What --isq costs: how far it moves a model's next-token distribution, on English prose and code.

It runs Candelabra's own decoder on the tuned CPU kernels, with and without quantization, so the rounding of
activations to 8 bits counts too.
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer

from candelabra import hub
from candelabra.arithmetic import ceil_div
from candelabra.daemon.platforms.host import usable_cores
from candelabra.limits import PAGE
from candelabra.models.cache import Cache
from candelabra.ops.cpu.backend import CpuOps
from candelabra.ops.cpu.library import usable_isas
from candelabra.ops.operands import Batch
from testkit.server.process import GRANITE, SMOL
from testkit.small_models.reading import load_model, loader

TOPICS = "assignment", "class", "exceptions", "execmodel", "formatstrings", "import", "objects", "truth"
LENGTH = 256  # tokens of each


def logprobs(model, tokens):  # -> [T, vocab]
    ops, count, pages = model.ops, len(tokens), ceil_div(len(tokens), PAGE)

    def ints(values):
        return torch.tensor(list(values), dtype=torch.int32)

    tables = ints(range(1, pages + 1))[None], ints([1]), ints([0])[None]
    batch = Batch(ints(tokens), ints(range(count)), ints([0] * count), ints([0, count]), 0, count, *tables)
    hidden, cache = (
        ops.empty([count, model.config.hidden], ops.dtype),
        Cache(ops, model.cache_entries, pages, 1),
    )
    model.forward(hidden, batch, cache)
    return model.logits(hidden)[0, :, : model.config.vocab].log_softmax(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMOL, GRANITE], help="hub names or folders")
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| model | --isq | mean KL, nats | same top token | CPU seconds to load |\n" + "| --- " * 5 + "|")
    for name in args.models:
        folder = hub.download(name) if hub.is_hub_name(name) else hub.local_folder(name)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        passages = [tokenizer.encode(topics[topic]).ids[:LENGTH] for topic in TOPICS]
        for isq in None, "head-int8", "int8", "int4":
            started = time.process_time()
            model = load_model(loader(folder, ops=CpuOps(args.threads, usable_isas()[0]), isq=isq))
            seconds = time.process_time() - started
            found = torch.cat([logprobs(model, tokens) for tokens in passages])
            if isq is None:
                exact = found
            divergence = (exact.exp() * (exact - found)).sum(-1).mean()
            agreement = (exact.argmax(-1) == found.argmax(-1)).float().mean()
            print(
                f"| {name} | {isq or 'none'} | {divergence:.4f} | {agreement:.1%} | {seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
