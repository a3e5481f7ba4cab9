"""The `candelabra` command."""

import argparse
import logging
import sys
from importlib.metadata import PackageNotFoundError, version
from typing import NoReturn

from candelabra.cli.check import add_check_flags, check
from candelabra.cli.flags import add_flags, idle_flags, make_settings
from candelabra.cli.serve import serve
from candelabra.errors import CandelabraError

log = logging.getLogger("candelabra")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def main() -> NoReturn:
    words = sys.argv[1:]
    checking = words[:1] == ["check"]
    if checking:
        about = "Say whether these flags would start a server, and with what memory. No weight is loaded."
        parser = Parser(prog="candelabra check", description=about, allow_abbrev=False)
        add_check_flags(parser)
    else:
        about = (
            "Serve a language model over HTTP. `candelabra check` tries the same flags without loading it."
        )
        parser = Parser(prog="candelabra", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=_version())
    add_flags(parser)
    args = parser.parse_args(words[1:] if checking or words[:1] == ["serve"] else words)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    log.setLevel(logging.DEBUG if args.verbose else logging.INFO)
    try:
        if checking and args.assume_gpu:
            if args.cpu:
                parser.error("--assume-gpu and --cpu exclude each other")
            args.devices = args.devices or (0,)  # so that a machine without a GPU does not mean --cpu
        settings = make_settings(args)
        for flag in idle_flags(settings):
            log.warning("%s has no effect on %s ranks", flag, "CPU" if settings.cpu else "GPU")
        if checking:
            check(settings, args.assume_gpu)
        else:
            serve(settings)
    except CandelabraError as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)


def _version() -> str:
    try:
        return version("candelabra")
    except PackageNotFoundError:
        return "not installed, and running from its source"
