"""What was found of each optional path on one rank's card, and the file that keeps it."""

import hashlib
from typing import Literal

import msgspec

from candelabra.files import cache_folder

Outcome = Literal["taken", "no faster", "wrong", "unavailable", "faulted"]


class Finding(msgspec.Struct, frozen=True):
    outcome: Outcome
    conditions: str  # the driver and the libraries that it was found under
    gain: float = 0  # 0.1 is 10% more speed than without the path

    @property
    def is_barred(self) -> bool:
        return self.outcome in ("wrong", "unavailable", "faulted")


class Findings:
    def __init__(self, subject: str) -> None:
        """`subject` tells this card, model and shard from any other."""
        self._path = cache_folder() / "tuning" / f"{hashlib.sha256(subject.encode()).hexdigest()[:32]}.json"
        try:
            self.by_name = msgspec.json.decode(self._path.read_bytes(), type=dict[str, Finding])
        except (OSError, msgspec.DecodeError):
            self.by_name = {}

    def keep(self, name: str, finding: Finding | None) -> bool:
        """None forgets the option. Returns False if the file cannot be written."""
        findings = {each: found for each, found in (self.by_name | {name: finding}).items() if found}
        partial = self._path.with_suffix(".partial")
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(msgspec.json.encode(findings))
            partial.replace(self._path)
        except OSError:
            return False
        self.by_name = findings
        return True
