"""Time the real server on a GPU, by streaming from it over loopback: `python -m benchmarks.gpu.serving`.

A model for which no checkpoint is given gets generated weights of its full size. Flags after `--` go to every
server. See docs/performance.md.
"""

import argparse
import random
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from functools import cached_property
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from benchmarks.checkout import THIS_CHECKOUT
from benchmarks.cpu.servers import running
from benchmarks.gpu.streams import decode_rate, listen
from candelabra.errors import CandelabraError
from testkit.configs.uploads import END_OF_TEXT
from testkit.server import generated
from testkit.server.emulated import ENVIRONMENT

UPLOADS = {"35b": "Qwen3.5-35B-A3B-GPTQ-Int4", "27b": "Qwen3.6-27B-FP8"}
DRAFTS = 3
TOKENS_A_ROUND = 3.15  # assumed with generated weights, whose drafts are right only by luck
MAX_REPLY = 16384  # more than a stream gets before the client leaves it
PREFILLS = 3  # their median counts
REHEARSED = "Rehearsed with 4 layers and small loads. These numbers are not speeds."


class Row(NamedTuple):
    """One line of the table. Neighbours with the same model and drafts share a server."""

    model: str
    figure: Literal["decode", "prefill", "launch"]
    drafts: int = 0
    streams: int = 1
    prompt_tokens: int = 128

    def shrunk(self) -> "Row":
        return self._replace(streams=min(self.streams, 4), prompt_tokens=self.prompt_tokens // 64)


ROWS = {
    "35b-decode": Row("35b", "decode"),
    "35b-prefill": Row("35b", "prefill", prompt_tokens=8192),
    "35b-128": Row("35b", "decode", streams=128),
    "35b-256": Row("35b", "decode", streams=256),
    "35b-long": Row("35b", "decode", prompt_tokens=100_000),
    "35b-mtp": Row("35b", "decode", DRAFTS),
    "35b-long-mtp": Row("35b", "decode", DRAFTS, prompt_tokens=100_000),
    "27b-decode": Row("27b", "decode"),
    "27b-prefill": Row("27b", "prefill", prompt_tokens=8192),
    "27b-mtp": Row("27b", "decode", DRAFTS),
    "27b-launch": Row("27b", "launch", DRAFTS),
}


class Checkpoint:
    """The folder that a server is given, and prompts that suit its weights."""

    def __init__(self, folder: Path, is_generated: bool) -> None:
        self.folder, self.is_generated = folder, is_generated
        self.command = generated.COMMAND if is_generated else (sys.executable, "-m", "candelabra")

    def prompt(self, length: int) -> list[int]:
        """Each is new, so no cache helps. Real weights get real text, as their drafts depend on it."""
        if self.is_generated:
            return random.choices(range(END_OF_TEXT), k=length)
        start = random.randrange(len(self._text) - length)
        return self._text[start : start + length]

    @cached_property
    def _text(self) -> list[int]:
        paths = sorted([*THIS_CHECKOUT.glob("docs/*.md"), *THIS_CHECKOUT.glob("candelabra/**/*.py")])
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        encodings = tokenizer.encode_batch([path.read_text("utf-8") for path in paths])
        return [token for encoding in encodings for token in encoding.ids]


class Meter:
    """Measures rows on one running server. Each method returns the row's figure, and a note on it."""

    def __init__(self, url: str, checkpoint: Checkpoint, args: argparse.Namespace) -> None:
        self._url, self._checkpoint, self._args = url, checkpoint, args
        listen(url, [self._body(16)], seconds=0.1)  # a server's first request may be slow

    def prefill(self, row: Row) -> tuple[str, str]:
        times = []
        for _ in range(PREFILLS):
            self._wait_until_idle()
            [stream] = listen(self._url, [self._body(row.prompt_tokens)], seconds=0)
            times.append(stream.first_token - stream.sent)
        each = ", ".join(f"{1e3 * seconds:.0f}" for seconds in times)
        note = f"{row.prompt_tokens:,} tokens; first token after {each} ms"
        return f"{row.prompt_tokens / median(times):,.0f} tokens/s", note

    def decode(self, row: Row) -> tuple[str, str]:
        before = self._wait_until_idle()
        bodies = [self._body(row.prompt_tokens) for _ in range(row.streams)]
        streams = listen(self._url, bodies, self._args.seconds)
        counts, rate = self._wait_until_idle() - before, decode_rate(streams)
        waited = max(stream.first_token for stream in streams) - streams[0].sent
        note = f"{row.streams} x {row.prompt_tokens:,} tokens prefilled in {waited:.2f} s"
        if not row.drafts:
            return f"{rate:,.0f} tokens/s", f"{1e3 * row.streams / rate:.2f} ms a step; {note}"

        drafted, accepted = (
            counts[f"vllm:spec_decode_num_{of}_tokens_total"] for of in ("draft", "accepted")
        )
        # A round may have no drafts. And the last ones come too late for their tokens to be counted.
        rounds = max(
            counts["vllm:spec_decode_num_drafts_total"], counts["vllm:generation_tokens_total"] - accepted
        )
        tokens, drafts = 1 + accepted / rounds, drafted / rounds  # in one round
        seconds = tokens / rate
        note = f"{1e3 * seconds:.2f} ms a round of {drafts:.1f} drafts; {note}"
        if self._checkpoint.is_generated:
            return f"{TOKENS_A_ROUND / seconds:,.0f} tokens/s if a round gave {TOKENS_A_ROUND} tokens", note
        return f"{rate:,.0f} tokens/s", f"{tokens:.2f} tokens and {note}"

    def _body(self, prompt_tokens: int) -> dict[str, object]:
        prompt = self._checkpoint.prompt(prompt_tokens)
        return {"prompt": prompt, "max_tokens": MAX_REPLY, "temperature": self._args.temperature}

    def _wait_until_idle(self) -> Counter[str]:
        """Until the server has dropped the streams that were left. Returns its metrics."""
        while True:
            time.sleep(0.05)  # longer than the steps that were in flight
            with urllib.request.urlopen(f"{self._url}/metrics") as reply:
                families = text_string_to_metric_families(reply.read().decode())
            metrics = Counter({each.name: each.value for family in families for each in family.samples})
            if not metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"]:
                return metrics


class Benchmark:
    """Starts the servers that the rows need, and prints each row as soon as it is measured."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self._args, self._scratch = args, scratch
        self._checkpoints: dict[str, Checkpoint] = {}
        self._table = args.output / "table.md"
        self.has_failed = False
        args.output.mkdir(parents=True, exist_ok=True)
        self._table.write_text("")
        self._print(f"{REHEARSED}\n\n" * args.rehearse + "| row | weights | figure | notes |")
        self._print("| --- | --- | --- | --- |")

    def run(self, rows: dict[str, Row]) -> None:
        """The rows have one model and one number of drafts."""
        first, streams = next(iter(rows.values())), max(row.streams for row in rows.values())
        checkpoint = self._checkpoint(first.model)
        command = [*checkpoint.command, "--w", checkpoint.folder, "--d", 0]  # never the CPU
        command += ["--language-model-only", "--mtp", first.drafts, "--lookup", 0]
        command += ["--max-num-seqs", streams] if streams > 1 else []
        command += ["--disable-self-check"] * self._args.rehearse + self._args.server_flags
        left = dict(rows)
        try:
            log = self._args.output / f"{first.model}{'-mtp' * bool(first.drafts)}.log"
            with running(command, ENVIRONMENT, log) as server:
                print(f"ready after {server.seconds:.1f} s; its log is {log}", file=sys.stderr)
                meter = Meter(server.url, checkpoint, self._args)
                for name, row in rows.items():
                    if row.figure != "launch":
                        self._add(name, checkpoint, *getattr(meter, row.figure)(row))
                        del left[name]
            for name in list(left):  # the start above has cached the kernels
                with running(command, ENVIRONMENT, self._args.output / f"{name}.log") as server:
                    note = "kernels cached" + ", without reading weights" * checkpoint.is_generated
                    self._add(name, checkpoint, f"{server.seconds:.1f} s to ready", note)
                    del left[name]
        except (CandelabraError, OSError) as error:  # the other servers may still work
            self.has_failed = True
            for name in left:
                self._add(name, checkpoint, "FAILED", str(error).strip().rpartition("\n")[2])

    def _checkpoint(self, model: str) -> Checkpoint:
        if model not in self._checkpoints:
            given, layers = vars(self._args)[model], 4 if self._args.rehearse else None
            folder = given or generated.write_checkpoint(UPLOADS[model], self._scratch / model, layers)
            self._checkpoints[model] = Checkpoint(folder, is_generated=not given)
        return self._checkpoints[model]

    def _add(self, name: str, checkpoint: Checkpoint, figure: str, note: str) -> None:
        self._print(f"| {name} | {'generated' if checkpoint.is_generated else 'real'} | {figure} | {note} |")

    def _print(self, line: str) -> None:
        print(line, flush=True)
        with self._table.open("a") as table:
            print(line, file=table)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.serving", description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=f"of {', '.join(ROWS)}")
    for model, name in UPLOADS.items():
        add(f"--{model}", type=Path, metavar="FOLDER", help=f"a checkpoint of {name}")
    add("--seconds", type=float, default=1.5, help="of decoding in each row (default: %(default)s)")
    add("--temperature", type=float, default=0, help="above 0, the checkpoint's top-k and top-p apply")
    add("--output", type=Path, default=Path("serving"), metavar="FOLDER", help="for the table and the logs")
    add("--rehearse", action="store_true", help="at small sizes and unchecked, for the virtual card")
    add("server_flags", nargs="*", metavar="-- FLAG", help="for every server")
    args = parser.parse_args()
    rows = {name: row.shrunk() if args.rehearse else row for name, row in ROWS.items() if name in args.rows}
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(args, Path(scratch))
        for _, group in groupby(rows.items(), lambda item: (item[1].model, item[1].drafts)):
            benchmark.run(dict(group))
    return int(benchmark.has_failed)


if __name__ == "__main__":
    sys.exit(main())
