"""A copy of a checkpoint's small files, for transformers to read.

It is made from the same bytes as the cache's key, and holds none of the checkpoint's code. It is plain UTF-8:
transformers cannot read a file that an editor saved with a byte-order mark or as UTF-16.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from candelabra.errors import CandelabraError
from candelabra.files import decode_json, decode_text, refuse_lfs_pointer
from candelabra.pretrained.resolved import Json, SmallFiles


class CleanCopy:
    """Writes `files` into `folder`. Errors name the `original` folder, as the user knows only that."""

    def __init__(self, original: Path, files: SmallFiles, folder: Path) -> None:
        self.original, self.folder = original, folder
        self.json: dict[str, Json] = {}  # each JSON file, as it is written
        self.names: set[str] = set()
        for name, data in files.items():
            refuse_lfs_pointer(original / name, data)
            if name.endswith(".json"):
                self.json[name] = decode_json(data, original / name)
            if not name.endswith(".model"):
                data = decode_text(data, original / name).encode()
            if name.endswith(".jinja") and not data.strip():  # as a failed copy leaves it
                continue
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
            self.names.add(name)

    @contextmanager
    def blaming(self, *names: str) -> Iterator[None]:
        """A bad file makes transformers fail in any way. Say which files it was reading."""
        try:
            yield
        except CandelabraError:
            raise
        except Exception as error:
            read = ", ".join(name for name in names if name in self.names)
            cause = " ".join(str(error).replace(str(self.folder), str(self.original)).split())
            raise CandelabraError(
                f"transformers cannot read {read} in {self.original}: {type(error).__name__}: {cause[:500]}"
            ) from None

    def require(self, condition: bool, name: str, what: str) -> None:
        if not condition:
            raise CandelabraError(f"{self.original / name}: {what}")
