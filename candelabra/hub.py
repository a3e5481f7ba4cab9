"""Turn what the user named into a local folder, downloading from the Hugging Face hub if need be.

huggingface_hub is slow to import, and a local folder does without, so each function imports what it needs.
"""

import hashlib
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

from candelabra.errors import CandelabraError
from candelabra.files import INDEX, SINGLE, explain_absence, indexed_files, other_format
from candelabra.units import show_size

log = logging.getLogger("candelabra")
SMALL_FILES = [
    *("config.json", "generation_config.json", "*quant*_config.json", "*processor_config.json", INDEX),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.*"),
]
CONNECTIONS = 8
LINE_EVERY = 5  # seconds


def local_folder(path: str) -> Path:
    folder = Path(path).expanduser().absolute()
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


def download(name: str, weights: bool = True) -> Path:
    """The model's folder in the hub's cache. Of the weights, only those that would be loaded are fetched."""
    from huggingface_hub import errors, list_repo_files, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        folder = Path(snapshot_download(name, allow_patterns=SMALL_FILES, ignore_patterns=["*/*"]))
        if not (folder / "config.json").exists():
            raise CandelabraError(f"{name} has no config.json{other_format(list_repo_files(name))}")
        if weights and (missing := [file for file in _shards(name, folder) if not (folder / file).exists()]):
            _download_shards(name, folder, missing)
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
            "The same command goes on from where it stopped"
        ) from None


def _shards(name: str, folder: Path) -> list[str]:
    from huggingface_hub import list_repo_files

    indexed = indexed_files(folder) or [SINGLE]
    for names in indexed, [SINGLE]:
        if all((folder / file).exists() for file in names):
            return names
    files = [
        file for file in list_repo_files(name, revision=folder.name) if "/" not in file or file in indexed
    ]
    if set(indexed) & set(files):
        return indexed
    shards = [SINGLE] if SINGLE in files else [file for file in files if file.endswith(".safetensors")]
    if not shards:
        raise CandelabraError(f"{name} has no .safetensors file{other_format(files)}")
    return shards


class Shard(NamedTuple):
    name: str
    url: str
    size: int
    blob: Path  # where the cache keeps it, under its hash

    @property
    def partial(self) -> Path:
        return self.blob.with_suffix(".partial")

    def downloaded(self) -> int:
        for path in self.partial, self.blob:
            with suppress(FileNotFoundError):
                return path.stat().st_size
        return 0


def _download_shards(name: str, folder: Path, files: list[str]) -> None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    def describe(file: str) -> Shard:
        url = hf_hub_url(name, file, revision=folder.name)
        about = get_hf_file_metadata(url)
        return Shard(file, url, about.size or 0, folder.parents[1] / "blobs" / Path(about.etag or file).name)

    def fetch(shard: Shard) -> None:
        _download_blob(shard)
        hf_hub_download(name, shard.name, revision=folder.name)  # finds the blob, and links it

    with ThreadPool(CONNECTIONS) as pool:  # its threads, unlike an executor's, do not hold up Ctrl-C
        shards = pool.map(describe, files)
        with _progress(f"downloading {name}", sum(shard.size for shard in shards)) as show:
            jobs = pool.map_async(fetch, shards, chunksize=1)
            while not jobs.ready():
                show(sum(shard.downloaded() for shard in shards))
                jobs.wait(0.2)
            jobs.get()


def _download_blob(shard: Shard) -> None:
    """huggingface_hub throws away a partial file when it is interrupted, and a shard is gigabytes."""
    from huggingface_hub.constants import MAX_HTTP_DOWNLOAD_SIZE
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

    with WeakFileLock(shard.blob.with_suffix(".lock")):
        if shard.blob.exists() or not 0 < shard.size <= MAX_HTTP_DOWNLOAD_SIZE:
            return
        with shard.partial.open("a+b") as file:
            resumed = file.tell()
            http_get(
                shard.url, file, resume_size=resumed, expected_size=shard.size, headers=build_hf_headers()
            )
            file.seek(0)
            check = resumed and re.fullmatch("[0-9a-f]{64}", shard.blob.name)
            damaged = check and hashlib.file_digest(file, "sha256").hexdigest() != shard.blob.name
        if damaged:
            shard.partial.unlink()  # so the library starts it afresh
        else:
            shard.partial.replace(shard.blob)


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
