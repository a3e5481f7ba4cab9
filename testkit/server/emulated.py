"""The real command with its GPU ranks on the emulator: `python -m testkit.server.emulated FLAGS`."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = sys.executable, "-m", "testkit.server.emulated"
SEARCH_PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
ENVIRONMENT = os.environ | {"PYTHONPATH": SEARCH_PATH}


def run_rank(module):
    import importlib

    from candelabra.daemon import startup
    from testkit.server.emulated_platform import EmulatedPlatform

    tunes = "tuning" in sys.argv  # that part of `check --run`
    startup.open_platform = lambda launch: EmulatedPlatform(launch.settings, launch.rank, tunes=tunes)
    del sys.argv[1:3]
    importlib.import_module(module).main()


def run_command():
    from candelabra.cli import card_check, check, main
    from candelabra.runtime.ranks import launcher
    from candelabra.runtime.scheduling import draft_cost

    # The emulator's clock says nothing of a draft's cost.
    draft_cost.DraftCostModel.threshold = lambda self, sequences: 0.3
    launcher.DAEMON = [*COMMAND, "rank", "candelabra.daemon.main"]
    check.CHECKER = [*COMMAND, "rank", "candelabra.daemon.check"]
    card_check.RANK = [*COMMAND, "rank", "candelabra.daemon.card_check"]
    main.main()


if __name__ == "__main__":
    run_rank(sys.argv[2]) if sys.argv[1] == "rank" else run_command()
