"""Run each part of the GPU check in a process of its own, under a time limit, and print one table."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
COLUMNS = "part", "what", "result", "time", "GB/s", "of copy", "torch's time"
REHEARSED = "Rehearsed on the emulator at small sizes. These numbers are not speeds."
ENGINE = ["torch", "msgspec", "numpy", "psutil"]
TESTS = [*ENGINE, "pytest", "hypothesis", "transformers"]
SERVER = ["httpx", "jinja2", "llguidance", "prometheus_client", "rich", "starlette", "uvicorn", "zmq"]


class Part(NamedTuple):
    seconds: int  # the parts' limits add up to less than eight minutes; what one leaves, the next may use
    packages: list[str]
    target: str  # a module of this folder, or what pytest takes
    chosen: tuple[str, str] | None = None  # for pytest's -k: on a card, and in a rehearsal


PARTS = {
    "ops": Part(130, TESTS, "tests/ops", ("real-gpu", "test_rows and cuda-sm90")),
    "graphs": Part(40, ENGINE, "gpu_graphs"),
    "nccl": Part(40, ENGINE, "gpu_nccl"),
    "server": Part(80, TESTS + SERVER, "tests/e2e/test_gpu_server.py", ("real_gpus", "two_emulated")),
    "speed": Part(180, ENGINE, "gpu_speed"),
}


def run_part(name, rehearse, seconds):
    """Its rows. It has failed unless it says otherwise."""
    part = PARTS[name]
    if missing := [
        package for package in part.packages + ["cupy"] * (not rehearse) if not find_spec(package)
    ]:
        return [{"what": f"needs {', '.join(missing)}", "result": "skipped"}]
    with tempfile.TemporaryDirectory() as folder:
        report, log = Path(folder, "report"), Path(folder, "log")
        if part.chosen:
            workers = ["-n", "8"] if name == "ops" and find_spec("xdist") and not rehearse else []
            command = ["pytest", "-q", part.target, "-k", part.chosen[rehearse], f"--junitxml={report}"]
            command += ["-p", "no:cacheprovider", *workers]
        else:
            command = [f"benchmarks.{part.target}", str(report), *["--rehearse"] * rehearse]
        status = execute([sys.executable, "-m", *command], log, seconds)
        rows = (read_tests if part.chosen else read_rows)(report.read_text()) if report.exists() else []
        if status != 0 or not rows:
            output = log.read_text(errors="replace")
            print(output[-8000:], file=sys.stderr)
            last = "".join(output.strip().splitlines()[-1:])
            rows.append({"what": f"ran past {seconds:.0f} s" if status is None else last, "result": "FAILED"})
        return rows


def execute(command, log, seconds):
    """The exit status, or None if it ran out of time. Nothing that it started is left."""
    with log.open("wb") as file:
        process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, start_new_session=True)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def read_rows(report):
    return [json.loads(line) for line in report.splitlines()]


def read_tests(report):
    outcomes = {"passed": 0, "skipped": 0, "FAILED": 0}
    for case in ElementTree.fromstring(report).iter("testcase"):
        tags = {child.tag for child in case}
        outcomes[
            "FAILED" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        ] += 1
    return [{"what": f"tests: {count}", "result": result} for result, count in outcomes.items() if count]


def table(rows):
    cells = [COLUMNS, ["---"] * len(COLUMNS), *([row.get(name, "") for name in COLUMNS] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu_check", description="Test and time the GPU path.")
    parser.add_argument("--part", action="append", choices=PARTS, help="only this one; may be repeated")
    parser.add_argument("--rehearse", action="store_true", help="on the emulator, at small sizes")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the table here too")
    args = parser.parse_args()
    rows, deadline = [], time.monotonic()
    for name in args.part or PARTS:
        print(f"{name}...", file=sys.stderr)
        deadline += PARTS[name].seconds * (20 if args.rehearse else 1)
        rows += [row | {"part": name} for row in run_part(name, args.rehearse, deadline - time.monotonic())]
    text = f"{REHEARSED}\n\n" * args.rehearse + table(rows)
    print(text, end="")
    if args.output:
        args.output.write_text(text)
    results = {row["result"] for row in rows}
    sys.exit(1 if "FAILED" in results else 3 if "skipped" in results else 0)


if __name__ == "__main__":
    main()
