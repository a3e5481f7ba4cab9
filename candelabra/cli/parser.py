"""A parser whose errors name a mistyped flag, but never its value: that may be an API key."""

import argparse
import difflib
import re
from typing import NoReturn

# Word processors and web pages turn two hyphens into a dash.
FLAG = re.compile(r"[-\u2013\u2014]{1,2}[A-Za-z][\w-]*")
KEY_FLAG = "--api-key"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")

    def read(self, words: list[str]) -> argparse.Namespace:
        """Flags are checked first, because argparse would take an unknown one's value for the model."""
        previous = ""
        for word in words[: words.index("--")] if "--" in words else words:
            if match := FLAG.match(word):
                if word.partition("=")[0] not in self._option_string_actions:
                    self.error(self._explain(match[0], previous))
                previous = match[0]
        args, strays = self.parse_known_args(words)
        if strays:
            before = [word for word in words[: words.index(strays[0])] if FLAG.match(word)]
            place = f", after {before[-1].partition('=')[0]}" if before else ""
            self.error(f"there is a value too many{place}")
        return args

    def _explain(self, flag: str, previous: str) -> str:
        known = self._option_string_actions
        if flag in known:  # as from a list of arguments in which both are one string
            return f"{flag} and its value must be two words, or be joined by ="
        if flag.startswith(KEY_FLAG):
            return f"unknown flag {KEY_FLAG}...: did you mean {KEY_FLAG} KEY or {KEY_FLAG}-file FILE?"
        spelled = "--" + flag.lstrip("-\u2013\u2014").replace("_", "-").lower()
        near = difflib.get_close_matches(spelled, known, n=1, cutoff=0.8)
        if previous == KEY_FLAG and not near:
            return f"an unknown flag follows {KEY_FLAG}. If it is a key, write {KEY_FLAG}=KEY"
        return f"unknown flag {flag}" + (f": did you mean {near[0]}?" if near else "")
