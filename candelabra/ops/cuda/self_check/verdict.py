"""What the self-check found, and the file that keeps it for later starts."""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec

from candelabra.files import cache_folder
from candelabra.ops.cuda import compiler, paths
from candelabra.ops.cuda.driver import Device


class Verdict(msgspec.Struct, frozen=True):
    """A wrong kernel with no replacement leaves no verdict: the start fails, and the next checks again."""

    kernels: frozenset[str] = frozenset()  # that are right, or that `avoided` keeps from running
    avoided: frozenset[paths.Path] = frozenset()
    notices: tuple[str, ...] = ()  # for the user, one for each wrong result
    seconds: float = 0


def source_digest() -> str:
    """Of the ops and their kernels."""
    digest = hashlib.sha256()
    for path in *sorted(Path(__file__).parents[2].rglob("*.py")), *sorted(compiler.KERNELS.iterdir()):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class VerdictFile:
    def __init__(self, gpu: Device, conditions: str) -> None:
        """A verdict holds for this very card, this source of the kernels, and whatever `conditions` says."""
        subject = gpu.name, gpu.identity, gpu.arch, gpu.multiprocessors, conditions, source_digest()
        key = hashlib.sha256(repr(subject).encode())
        self._path = cache_folder() / "verdicts" / f"{key.hexdigest()[:32]}.json"

    def read(self) -> Verdict | None:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=Verdict)
        except (OSError, msgspec.DecodeError):
            return None

    def write(self, verdict: Verdict) -> None:
        with suppress(OSError):  # without a cache, the next start merely checks again
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(msgspec.json.encode(verdict))

    def delete(self) -> None:
        with suppress(OSError):
            self._path.unlink()
