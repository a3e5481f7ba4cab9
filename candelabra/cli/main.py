"""The `candelabra` command."""

import argparse
import logging
import sys
from importlib.metadata import version
from typing import NoReturn

from candelabra.cli.flags import add_flags, idle_flags, make_settings
from candelabra.cli.serve import serve
from candelabra.errors import CandelabraError

log = logging.getLogger("candelabra")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def main() -> NoReturn:
    parser = Parser(prog="candelabra", description="Serve a language model over HTTP.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("candelabra"))
    add_flags(parser)
    args = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    log.setLevel(logging.DEBUG if args.verbose else logging.INFO)
    try:
        settings = make_settings(args)
        for flag in idle_flags(settings):
            log.warning("%s has no effect on %s ranks", flag, "CPU" if settings.cpu else "GPU")
        serve(settings)
    except CandelabraError as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)
