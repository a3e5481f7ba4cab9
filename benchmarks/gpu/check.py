"""`candelabra check --run` on the 35B model, then the tests and a profile, with one table and one log."""

import argparse
import json
import re
import sys
import tempfile
import time
import tomllib
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from candelabra.cards import find_cards
from candelabra.check_report import Report, Result
from candelabra.errors import CandelabraError
from testkit.configs.sizes import MOE_GPTQ, SMALL

ROOT = Path(__file__).parents[2]
COLUMNS = "part", "what", "result", "time", "gain", "tokens/s", "GB/s", "of copy", "torch's time"
REHEARSED = "Rehearsed on the emulator at small sizes. These numbers are not speeds."
TEST_PACKAGES = "pytest", "hypothesis"
SECONDS = 475  # for all parts together
MARGIN = 5  # seconds that `check --run` gets to end a part itself, before it is ended with it


class Part(NamedTuple):
    share: int  # of SECONDS. What one part leaves, the next may use.
    packages: tuple[str, ...] = ()  # besides the package's own dependencies
    tests: str = ""  # what pytest takes
    chosen: tuple[str, str] = "", ""  # for pytest's -k: on a card, and in a rehearsal


# The first two get far more than they usually need, for compiling and for a slow start of NCCL.
PARTS = {
    "kernels": Part(130),
    "nccl": Part(80),
    "graphs": Part(40),
    "tuning": Part(40),
    "steps": Part(40),
    "ops": Part(70, TEST_PACKAGES, "tests/ops", ("real-gpu", "test_rows and cuda-sm90")),
    "server": Part(55, (*TEST_PACKAGES, "httpx"), "tests/e2e/test_gpu_server.py", ("real_gpus", "act_order")),
    "speed": Part(60),
}


def missing_packages(part: Part, rehearse: bool) -> list[str]:
    """By the names that pip takes."""

    def is_installed(name: str) -> bool:
        return any(True for _ in metadata.distributions(name=name))

    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [*(re.split(r"[^\w-]", requirement)[0] for requirement in requirements), *part.packages]
    missing = [name for name in names if not is_installed(name)]
    if not rehearse and not any(map(is_installed, ("cupy-cuda12x", "cupy-cuda13x", "cupy"))):
        missing.append("cupy-cuda13x or cupy-cuda12x")
    return missing


def command_for(name: str, rehearse: bool, seconds: float, log: Path, scratch: Path) -> list[str]:
    part = PARTS[name]
    if part.tests:
        return ["benchmarks.gpu.run_tests", str(ROOT / part.tests), part.chosen[rehearse]]
    if name == "speed":
        return ["benchmarks.gpu.speed", *["--rehearse"] * rehearse]
    sizes = SMALL if rehearse else {} if name in ("tuning", "steps") else {"num_hidden_layers": 4}
    (scratch / "config.json").write_text(json.dumps(MOE_GPTQ | sizes))
    flags = ["--w", scratch, "--part", name, "--output", log, "--time-limit", max(1, int(seconds - MARGIN))]
    if rehearse:
        flags += ["--d", "0,1" if name == "nccl" else "0", "--max-num-seqs", 2, "--max-num-batched-tokens", 8]
    else:
        flags += ["--d", ",".join(map(str, range(card_count())))]
    return ["testkit.server.emulated" if rehearse else "candelabra", "check", "--run", *map(str, flags)]


def card_count() -> int:
    try:
        return max(1, len(find_cards()))
    except CandelabraError:  # the part will say why
        return 1


def run_part(report: Report, name: str, rehearse: bool, seconds: float) -> list[Result]:
    if missing := missing_packages(PARTS[name], rehearse):
        return [Result("skipped", f"needs {', '.join(missing)}", {})]
    with tempfile.TemporaryDirectory() as scratch:
        command = command_for(name, rehearse, seconds, report.path, Path(scratch))
        results = report.run(f"gpu_check: {name}", [sys.executable, "-m", *command], seconds)
    # The model was not chosen for this card.
    return [each._replace(outcome="skipped") if "the model needs" in each.what else each for each in results]


def table(rows: list[dict[str, str]]) -> str:
    cells = [COLUMNS, ["---"] * len(COLUMNS), *([row.get(name, "") for name in COLUMNS] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check", description="Test and time the GPU path.")
    parser.add_argument("--part", action="append", choices=PARTS, help="only this one; may be repeated")
    parser.add_argument("--rehearse", action="store_true", help="on the emulator, at small sizes")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the table here, and FILE.log")
    args = parser.parse_args()
    report = Report(Path(f"{args.output or 'gpu_check'}.log").absolute())
    rows, text, deadline = [], "", time.monotonic()
    chosen = args.part or list(PARTS)
    seconds = SECONDS * (20 if args.rehearse else 1)
    shares = sum(PARTS[name].share for name in chosen)
    for name in chosen:
        print(f"{name}... (its log is in {report.path})", file=sys.stderr)
        deadline += seconds * PARTS[name].share / shares
        for outcome, what, figures in run_part(report, name, args.rehearse, deadline - time.monotonic()):
            rows.append({"part": name, "what": what, "result": outcome, **figures})
        text = f"{REHEARSED}\n\n" * args.rehearse + table(rows)
        if args.output:
            args.output.write_text(text)
    print(text, end="")
    outcomes = {row["result"] for row in rows}
    return 1 if "FAILED" in outcomes else 3 if "skipped" in outcomes else 0


if __name__ == "__main__":
    sys.exit(main())
