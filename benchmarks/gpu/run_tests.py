"""Run tests on a card as a part of the GPU check: `python -m benchmarks.gpu.run_tests PATH KEYWORDS`.

After a fault of the device, every later call in that process fails too. So the tests that are left go on in a
new one. Each failure is written out at once, and each file's count at its end, in case time runs out.
"""

import multiprocessing
import sys
from collections import Counter
from collections.abc import MutableSequence

import pytest
import torch

from candelabra.check_report import announce

DEVICE_FAULT = 70  # an exit status that pytest does not use


class Progress:
    """A plugin of pytest."""

    def __init__(self, finished: MutableSequence[str]) -> None:
        self._finished = finished  # by any process
        self._counts: Counter[str] = Counter()

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        finished = set(self._finished)
        items[:] = [item for item in items if item.nodeid not in finished]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            print(report.longreprtext, report.capstdout, report.capstderr, sep="\n")
            announce("FAILED", report.nodeid)
        elif report.skipped or report.when == "call":
            self._counts[report.outcome] += 1

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None):
        self._finished.append(item.nodeid)  # first, so that a test that crashes is not tried again
        result = yield
        has_faulted = device_has_faulted()
        if has_faulted or not nextitem or nextitem.path != item.path:
            for outcome, count in self._counts.items():
                announce(outcome, f"{item.path.name}: {count} tests")
            self._counts.clear()
        if has_faulted:
            announce("FAILED", f"the device faulted in {item.nodeid}")
            pytest.exit("the device has faulted", DEVICE_FAULT)
        return result


def device_has_faulted() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def run_pytest(path: str, keywords: str, finished: MutableSequence[str]) -> None:
    arguments = ["-v", "--tb=short", "-rN", "-p", "no:cacheprovider", path, "-k", keywords]
    sys.exit(int(pytest.main(arguments, [Progress(finished)])))


def main() -> int:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        finished = manager.list()
        while True:
            before = len(finished)
            process = context.Process(target=run_pytest, args=(*sys.argv[1:], finished))
            process.start()
            process.join()
            has_crashed = process.exitcode < 0 and len(finished) > before
            if has_crashed:
                announce("FAILED", f"signal {-process.exitcode} ended {finished[-1]}")
            elif process.exitcode != DEVICE_FAULT:
                return process.exitcode


if __name__ == "__main__":
    sys.exit(main())
