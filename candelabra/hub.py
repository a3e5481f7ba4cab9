"""Turn what the user named into a local folder, downloading from the Hugging Face hub if need be.

huggingface_hub is slow to import, and a local folder does without, so each function imports what it needs.
"""

import io
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from candelabra.errors import CandelabraError
from candelabra.pretrained.cache import read_resolved
from candelabra.pretrained.resolved import ADDED_TOKENS, TOKENIZER, USUAL_FILES, VOCABULARY_FILES
from candelabra.units import show_size
from candelabra.weight_files import (
    ADAPTER_CONFIG,
    INDEX,
    SINGLE,
    choose_weights,
    explain_absence,
    indexed_files,
    other_format,
)

log = logging.getLogger("candelabra")
CONNECTIONS = 8
LINE_EVERY = 5  # seconds between lines of progress, where there is no terminal
BUSY = 429, 500, 502, 503, 504  # HTTP statuses that are worth another try
PAUSES = 1, 2, 4, 8, 16  # seconds before each further try


def local_folder(path: str) -> Path:
    folder = Path(path).expanduser().absolute()
    if re.search("[\udc80-\udcff]", str(folder)):  # Python holds bytes that are not UTF-8 as surrogates
        raise CandelabraError(f"the path {str(folder)!a} is not UTF-8 text: rename it, or give a link to it")
    if folder.is_file():
        raise CandelabraError(
            f"{folder} is a file{other_format([folder.name])}: "
            "give the folder that holds config.json and the safetensors"
        )
    if not folder.is_dir():
        raise CandelabraError(f"the folder {folder} does not exist")
    if not (folder / "config.json").is_file():
        inside = [*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")]
        hint = f"; try {inside[0].parent}" if inside else explain_absence(folder)
        raise CandelabraError(f"the folder {folder} holds no config.json{hint}")
    return folder


def is_hub_name(model: str) -> bool:
    return model.count("/") <= 1 and not model.startswith(("/", ".", "~")) and not Path(model).exists()


def download(name: str, weights: bool = True, revision: str | None = None) -> Path:
    """The model's folder in the hub's cache, which is named after its commit.

    Of the weights, only those that would be loaded are fetched.
    """
    from huggingface_hub import errors

    try:
        folder = _download_small_files(name, revision)
        if weights and not _has_weights(folder):
            _download_weights(name, folder)
        return folder
    except CandelabraError:
        raise
    except errors.GatedRepoError:
        raise CandelabraError(f"{name} is gated: accept its terms on the hub, then set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise CandelabraError(f"{name} is neither a folder nor a model that the hub shows you") from None
    except Exception as error:  # the HTTP client's errors differ between releases of huggingface_hub
        raise CandelabraError(
            f"{name} is not whole in the cache, and downloading it failed ({error}). "
            "The same command fetches the files that are still missing"
        ) from None


def _download_small_files(name: str, revision: str | None) -> Path:
    folder = _snapshot(name, revision, [*USUAL_FILES, INDEX, ADAPTER_CONFIG])
    if not (folder / "config.json").exists():
        raise CandelabraError(f"{name} has no config.json{other_format(list(_list_files(name, folder)))}")
    if not (folder / TOKENIZER).exists():
        _snapshot(name, folder.name, [*VOCABULARY_FILES, ADDED_TOKENS])
    return folder


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Fetch the files that match. On a busy hub the library retries a file, but not the list of files."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    # A star in a pattern matches slashes too, and would fetch the configs of other variants.
    fetch = partial(
        snapshot_download, name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*.json"
    )
    for seconds in PAUSES:
        try:
            return Path(str(fetch()))
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__
            if not isinstance(cause, errors.HfHubHTTPError) or cause.response.status_code not in BUSY:
                raise
            log.info("the hub is busy: asking for %s again in %d s", name, seconds)
            time.sleep(seconds)
    return Path(str(fetch()))


def _has_weights(folder: Path) -> bool:
    """Whether the cache alone shows that it is whole, so that the model starts without a network."""
    shards = indexed_files(folder) or [SINGLE]
    return (folder / SINGLE).exists() or all((folder / shard).exists() for shard in shards)


def _list_files(name: str, folder: Path) -> dict[str, int]:
    """The size of each file of the commit, from the list that `snapshot_download` has kept."""
    from huggingface_hub import get_cached_repo_tree

    return {file.path: file.size for file in get_cached_repo_tree(name, revision=folder.name)}


def _download_weights(name: str, folder: Path) -> None:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    sizes = _list_files(name, folder)
    shards = choose_weights(sizes, indexed_files(folder), name)
    if not shards:
        raise CandelabraError(f"{name} has no .safetensors file{other_format(list(sizes))}")
    missing = [file for file in shards if not (folder / file).exists()]
    if not missing:
        return
    read_resolved(folder)  # fail now, and not after gigabytes, if transformers refuses the checkpoint
    meters: dict[str, list[Any]] = {file: [] for file in missing}  # each file's progress bars; Xet makes two

    def fetch(file: str) -> None:
        class Meter(tqdm):  # type: ignore[type-arg]
            """Counts bytes, and shows nothing."""

            def __init__(self, *args: Any, **options: Any) -> None:
                options.update(file=io.StringIO(), disable=False)
                super().__init__(*args, **options)
                meters[file].append(self)

        hf_hub_download(name, file, revision=folder.name, tqdm_class=Meter)

    total = sum(sizes.get(file, 0) for file in missing)
    # The threads of this pool, unlike those of `snapshot_download`, do not hold up Ctrl-C.
    with ThreadPool(CONNECTIONS) as pool, _progress(f"downloading {name}", total) as show:
        jobs = pool.map_async(fetch, missing, chunksize=1)
        while not jobs.ready():
            show(sum(max((meter.n for meter in own), default=0) for own in meters.values()))
            jobs.wait(0.2)
        jobs.get()


@contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, plain lines elsewhere."""
    from rich import progress
    from rich.console import Console

    due = 0.0

    def line(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + LINE_EVERY
            log.info("%s: %s of %s", title, show_size(done), show_size(total))

    if not sys.stderr.isatty():
        yield line
        return
    sizes = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    columns = title, progress.BarColumn(), *sizes, progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.update(task, completed=done)
