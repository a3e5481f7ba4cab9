"""The real command, whose last rank fails when a test says so: `python -m testkit.server.faulty FLAGS`."""

import os
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from testkit.server import process as server
from testkit.server.emulated import ENVIRONMENT

COMMAND = sys.executable, "-m", "testkit.server.faulty"
POISON = [6, 6, 6]  # a step that admits this prompt fails
MID_STREAM = 40  # the position at which an order for a step is carried out
FAULTS = {
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
    "stop": lambda: signal.raise_signal(signal.SIGSTOP),
    "hang": lambda: threading.Event().wait(),  # the others wait in a collective; heartbeats go on
}


class Orders:
    """How a test tells the rank what to do: through empty files in a folder that both know.

    The rank looks there at three places: "connecting", "loading" and "mid-stream". An order such as
    "kill loading" makes it fail at that place, once. A `hold` makes it wait there until the hold ends.
    """

    def __init__(self, folder):
        self._folder = Path(folder)

    def give(self, order):
        (self._folder / order).touch()

    @contextmanager
    def hold(self, place):
        """Yields a function that waits for the rank to come there."""
        self.give(place)
        try:
            yield lambda: server.wait_until((self._folder / f"at {place}").exists, place)
        finally:
            (self._folder / place).unlink()
            (self._folder / f"at {place}").unlink(missing_ok=True)

    def obey(self, place):
        if (self._folder / place).exists():
            self.give(f"at {place}")
            server.wait_until(lambda: not (self._folder / place).exists(), "the end of a hold")
        for name, fault in FAULTS.items():
            if (order := self._folder / f"{name} {place}").exists():
                order.unlink()
                fault()


@contextmanager
def serve(model, *flags, orders=(), **options):
    """As `process.serve`. `orders` are given before the start, and later ones through `server.orders`."""
    with TemporaryDirectory() as folder:
        for order in orders:
            Orders(folder).give(order)
        environment = ENVIRONMENT | {"ORDERS": folder} | options.pop("env", {})
        with server.serve(model, *flags, command=(*COMMAND, "--cpu"), env=environment, **options) as running:
            running.orders = Orders(folder)
            yield running


def make_faulty(orders):
    from candelabra.daemon import startup
    from candelabra.daemon.step.runner import Runner

    connect, loader, launch = startup.connect, startup.Loader, Runner.launch

    def faulty_connect(*arguments):
        group = connect(*arguments)
        orders.obey("connecting")
        return group

    def faulty_loader(*arguments, **options):
        orders.obey("loading")
        return loader(*arguments, **options)

    def faulty_launch(runner, step):
        if any(admit.prompt == POISON for admit in step.admits):
            raise RuntimeError("an illegal memory access was encountered")
        if any(advance.start == MID_STREAM for advance in step.advances):
            orders.obey("mid-stream")
        return launch(runner, step)

    startup.connect, startup.Loader, Runner.launch = faulty_connect, faulty_loader, faulty_launch


def run_rank():
    from candelabra.daemon import main

    serve_steps = main._serve

    def faulty_serve(launch, *rest):
        if launch.rank == len(launch.settings.devices) - 1:
            make_faulty(Orders(os.environ["ORDERS"]))
        serve_steps(launch, *rest)

    main._serve = faulty_serve
    main.main()


def run_command():
    from candelabra.cli import main
    from candelabra.runtime import engine
    from candelabra.runtime.ranks import launcher, watchdog

    launcher.DAEMON = [*COMMAND, "rank"]
    watchdog.CONNECTING = int(os.environ.get("CONNECTING", watchdog.CONNECTING))
    watchdog.SILENCE = int(os.environ.get("SILENCE", watchdog.SILENCE))
    engine.REPORT_EVERY = 1
    main.main()


if __name__ == "__main__":
    run_rank() if sys.argv[1] == "rank" else run_command()
