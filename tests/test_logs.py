"""The log's formats, and that writing it never waits. The set-up is tested in processes of its own."""

import json
import logging
import os
import re
import subprocess
import sys

import pytest

from candelabra import logs

LINE = "x" * 99 + "\n"
START = "import logging, sys; from candelabra import logs; log = logging.getLogger('candelabra')\n"
# Each way in which Python code gets something onto stderr.
NOISE = """
import asyncio, threading, warnings
logging.getLogger("uvicorn.error").warning("from uvicorn")
warnings.warn("from warnings")
print("from print", file=sys.stderr)
print("from stdout", flush=True)
thread = threading.Thread(target=lambda: {}["from a thread"])
thread.start(), thread.join()
async def main():
    asyncio.get_running_loop().call_soon(lambda: {}["from asyncio"])
asyncio.run(main())
"""
SOURCES = "uvicorn", "warnings", "print", "stdout", "a thread", "asyncio"


def entry(message, *args):
    return logging.makeLogRecord({"msg": message, "args": args[0] if args else (), "levelname": "INFO"})


def run(script, **options):
    return subprocess.run([sys.executable, "-c", START + script], timeout=120, text=True, **options)


def test_text_has_a_date_a_level_and_the_fields_that_the_message_lacks():
    line = logs.TextFormatter().format(entry("read %(tokens)d", {"tokens": 5, "id": "a-1", "key": "Ann Lee"}))
    assert re.fullmatch(r'\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} INFO read 5 id=a-1 key="Ann Lee"', line)


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n", "\x85", "\u2028", "\x1b[1G", "\x0c"])
def test_no_text_can_pass_for_another_entry(end):
    forged = f'a" status=200{end}2027-01-01 00:00:00.000 INFO forged'
    record = entry(forged, {"path": forged, "level": "forged"})
    first, *others = logs.TextFormatter().format(record).splitlines()
    assert all(line.startswith("    ") for line in others) and "".join([first, *others]).isprintable()
    [line] = logs.JsonFormatter().format(record).splitlines()
    assert [json.loads(line)[name] for name in ("message", "path", "level")] == [forged, forged, "info"]


@pytest.mark.parametrize("is_blocking", [True, False])
def test_lines_that_a_stalled_reader_misses_are_bounded_and_counted(monkeypatch, is_blocking):
    monkeypatch.setattr(logs, "MOST_WAITING", 100 * len(LINE))
    reading, writing = os.pipe()
    os.set_blocking(writing, is_blocking)
    writer, before = logs.LogWriter(writing, logs.JsonFormatter()), logs.LogWriter.total_dropped
    for _ in range(20_000):  # 30 times what the pipe holds
        writer.write(LINE)
    writer.write("the last\n")
    with open(reading) as reader:
        lines = list(iter(reader.readline, "the last\n"))
        writer.wait_until_written(60)
    os.close(writing)
    dropped = sum(json.loads(line)["dropped_lines"] for line in lines if line != LINE)
    assert dropped == 20_000 - lines.count(LINE) == logs.LogWriter.total_dropped - before > 18_000


@pytest.mark.parametrize("make", [os.pipe, os.openpty])
def test_a_closed_pipe_or_terminal_only_loses_lines(make):
    reading, writing = make()
    os.close(reading)
    writer, before = logs.LogWriter(writing, logs.TextFormatter()), logs.LogWriter.total_dropped
    for _ in range(3):
        writer.write(LINE)
        writer.wait_until_written(60)
    os.close(writing)
    assert logs.LogWriter.total_dropped == before + 3


def test_all_that_python_prints_is_json_and_the_last_words_come_out():
    done = run(f"logs.start_server_log('json')\n{NOISE}\n1 / 0", capture_output=True)
    entries = [json.loads(line) for line in done.stderr.splitlines()]
    assert not done.stdout and len(entries) == len(SOURCES) + 1
    assert all(f"from {source}" in str(entry) for source, entry in zip(SOURCES, entries, strict=False))
    assert entries[-1]["level"] == "error" and entries[-1]["traceback"].endswith("division by zero")


def test_all_that_a_rank_prints_is_relayed_with_its_number(caplog):
    script = START + f"logs.start_rank_log()\n{NOISE}\nimport os; os.write(2, b'100% native \\xff')"
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", script], **output) as rank:
        logs.relay_rank_log(rank.stdout, 3)
    assert [record.args["rank"] for record in caplog.records] == [3] * (len(SOURCES) + 1)
    assert caplog.messages[-1] == "rank 3: 100% native \ufffd"
    assert caplog.records[4].args["traceback"].endswith("KeyError: 'from a thread'")


@pytest.mark.parametrize("make", [os.pipe, os.openpty])
def test_a_reader_that_never_reads_holds_up_neither_the_work_nor_the_exit(make):
    script = f"""
logs.EXIT_SECONDS = 0.1
logs.start_server_log("text")
for _ in range(2000):
    log.warning("x" * 100)
{NOISE}
from candelabra.comm.messages import Heartbeat
from candelabra.runtime.ranks.progress import StartupProgress
progress = StartupProgress(2)
progress.update(1, Heartbeat("loading", 1, 2, 0))
progress.close()
log.critical("the end")
sys.exit(7)"""
    reading, writing = make()
    try:
        assert run(script, stdout=writing, stderr=writing).returncode == 7
    finally:
        os.close(reading)
        os.close(writing)
