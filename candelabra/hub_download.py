"""Fetch the files of one repository from the Hugging Face hub, or do with the copy in a cache.

huggingface_hub is slow to import, and a local folder does without, so each function imports what it needs.
"""

import io
import logging
import multiprocessing
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from candelabra import hub_cache
from candelabra.errors import CandelabraError, summarize
from candelabra.hub_cache import Part, Snapshot
from candelabra.overrides import NO_OVERRIDES, Overrides, Place
from candelabra.pretrained.resolved import (
    ADDED_TOKENS,
    CONFIG,
    MODEL_FILES,
    NAMED_TEMPLATES,
    TOKENIZER,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
)
from candelabra.pretrained.sources import open_source
from candelabra.units import show_size
from candelabra.weight_files import (
    ADAPTER_CONFIG,
    INDEX,
    SINGLE,
    choose_weights,
    indexed_files,
    other_format,
)

log = logging.getLogger("candelabra")
CONNECTIONS = 8
LINE_EVERY = 5  # seconds between lines of progress, where there is no terminal
BUSY = 429, 500, 502, 503, 504  # HTTP statuses that are worth another try
PAUSES = 1, 2, 4, 8, 16  # seconds before each further try
PATIENCE_WITH_A_COPY, PATIENCE = 3, 30  # seconds to wait for the hub's first answer
# The small files of each part. A config.json also helps to choose the class of the tokenizer beside it.
PATTERNS = {
    Part.CONFIG: MODEL_FILES,
    Part.TOKENIZER: (*TOKENIZER_FILES, NAMED_TEMPLATES, CONFIG),
    Part.WEIGHTS: (*MODEL_FILES, INDEX, ADAPTER_CONFIG),
}
DISPENSABLE = {ADDED_TOKENS, INDEX}  # a tokenizer.json has the added tokens, and shards are found by name

_token: str | None = None  # None leaves it to huggingface_hub: HF_TOKEN, or the saved login


def use_token(token: str | None) -> None:
    """For this process alone. In the settings or in the environment, it would reach the ranks."""
    global _token
    _token = token


@dataclass
class Download:
    """Some parts of one repository. Of the weights, only those that would be loaded are fetched."""

    place: Place
    parts: list[Part]
    download_dir: str | None
    overrides: Overrides = NO_OVERRIDES  # with which the model must resolve before its weights are fetched

    @property
    def _patterns(self) -> list[str]:
        return [*MODEL_FILES, *(pattern for part in self.parts for pattern in PATTERNS[part])]

    def snapshot(self) -> Snapshot:
        """The hub's, or the one in the cache if the hub cannot be asked or its files cannot be fetched."""
        name, revision = self.place.name, self.place.revision
        copy = hub_cache.choose(self._cached(), revision, self.parts)
        if copy and copy.commit == revision and self._is_complete(copy):
            return copy  # a commit never changes
        try:
            self._ask_hub(has_copy=bool(copy))
            if copy and not copy.is_at(revision):
                copy = None  # it stood in only for want of a hub that says which commit is meant
            return Snapshot([self._download()])
        except CandelabraError:
            raise
        except Exception as error:  # the HTTP client's errors differ between releases of huggingface_hub
            if not copy:
                raise self._explain(error) from None
            if not (_is_offline(error) and copy.is_at(revision)):
                log.warning("%s: using %s from the cache, as %s", name, copy, _cause(error))
            patterns = {pattern for part in self.parts for pattern in PATTERNS[part]} - DISPENSABLE
            if absent := self._absent(copy, patterns):
                log.warning("%s: the cache lacks %s, so replies may differ", name, ", ".join(absent))
            return copy

    def _cached(self) -> list[Snapshot]:
        return hub_cache.read_snapshots(hub_cache.repositories(self.place.name, self.download_dir))

    def _ask_hub(self, has_copy: bool) -> None:
        """Fail soon if it is silent. The library would wait for minutes where a firewall drops packets."""
        from huggingface_hub import HfApi

        seconds = PATIENCE_WITH_A_COPY if has_copy else PATIENCE
        ask = partial(HfApi().model_info, self.place.name, revision=self.place.revision, token=_token)
        try:
            with ThreadPool(1) as pool:  # an HTTP client's timeout does not cover looking up the host's name
                pool.apply_async(ask).get(seconds)
        except multiprocessing.TimeoutError:
            raise TimeoutError(f"no answer in {seconds} s") from None
        except Exception as error:
            if has_copy or not _is_busy(error):  # the download waits for a busy hub
                raise

    def _download(self) -> Path:
        folder = self._fetch_matching(self.place.revision, self._patterns)
        if Part.CONFIG in self.parts and not (folder / CONFIG).exists():
            raise CandelabraError(
                f"{self.place.name} has no {CONFIG}{other_format(list(_sizes(self.place.name, folder)))}"
            )
        if Part.TOKENIZER in self.parts and not (folder / TOKENIZER).exists():
            self._fetch_matching(folder.name, list(VOCABULARY_FILES))
        # Without an index, only the hub's list shows which other files are weights.
        is_certain = (folder / SINGLE).exists() or (folder / INDEX).exists()
        if Part.WEIGHTS in self.parts and (Part.WEIGHTS.missing_from(folder) or not is_certain):
            _download_weights(self.place.name, folder, self.overrides)
        return folder

    def _fetch_matching(self, revision: str | None, patterns: list[str]) -> Path:
        """On a busy hub the library retries a file, but not the list of files."""
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
        fetch_all = partial(
            snapshot_download,
            self.place.name,
            revision=revision,
            cache_dir=self.download_dir,
            token=_token,
            allow_patterns=patterns,
            ignore_patterns="*/*.json",  # a star matches slashes too, and would fetch other variants' configs
        )
        for seconds in PAUSES:
            try:
                return Path(str(fetch_all()))
            except errors.LocalEntryNotFoundError as error:
                if not _is_busy(error.__cause__):
                    raise
                log.info("the hub is busy: asking for %s again in %d s", self.place.name, seconds)
                time.sleep(seconds)
        return Path(str(fetch_all()))

    def _is_complete(self, copy: Snapshot) -> bool:
        """Whether a download would add nothing to the cache that downloads go to."""
        own = hub_cache.repositories(self.place.name, self.download_dir)[0] / "snapshots" / copy.commit
        alone = Snapshot([own])
        return not alone.missing(self.parts) and self._absent(alone, self._patterns) == []

    def _absent(self, copy: Snapshot, patterns: Collection[str]) -> list[str] | None:
        """The files that the commit has and the cache has not. None if the cache has no list of its files."""
        from huggingface_hub import errors

        for folder in copy.folders:
            with suppress(errors.CachedRepoTreeNotFoundError):
                return [
                    file
                    for file in _sizes(self.place.name, folder)
                    if any(fnmatchcase(file, pattern) for pattern in patterns)
                    and not any((each / file).exists() for each in copy.folders)
                ]
        return None

    def _explain(self, error: Exception) -> CandelabraError:
        from huggingface_hub import errors

        name, revision = self.place.name, self.place.revision
        if isinstance(error, errors.GatedRepoError):
            return CandelabraError(f"{name} is gated: accept its terms on the hub, then set HF_TOKEN")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return CandelabraError(f"{name} is neither a folder nor a model that the hub shows you")
        if isinstance(error, errors.RevisionNotFoundError):
            return CandelabraError(f"{name} has no branch, tag or commit `{revision}` on the hub")
        wanted = f"{name} at {revision}" if revision else name
        if snapshots := self._cached():
            held = f"{snapshots[0].folders[0].parents[1]} {hub_cache.describe(snapshots, self.parts)}"
            again = (
                "" if _is_offline(error) else ". The same command fetches the files that are still missing"
            )
            return CandelabraError(f"{wanted} is not whole in the cache, and {_cause(error)}. {held}{again}")
        cache = hub_cache.repositories(name, self.download_dir)[0].parent
        return CandelabraError(
            f"{wanted} is not in the cache {cache}, and {_cause(error)}. "
            "If it is elsewhere on this machine, give its folder, or its cache as --download-dir"
        )


def _is_busy(error: BaseException | None) -> bool:
    from huggingface_hub import errors

    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code in BUSY


def _is_offline(error: Exception) -> bool:
    from huggingface_hub import errors

    return isinstance(error, errors.OfflineModeIsEnabled)


def _cause(error: Exception) -> str:
    if _is_offline(error):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename} cannot be written ({error.strerror})"
    return f"asking the hub failed ({summarize(error)})"


def _sizes(name: str, folder: Path) -> dict[str, int]:
    """The size of each file of a snapshot's commit, from the list that `snapshot_download` has kept."""
    from huggingface_hub import get_cached_repo_tree

    tree = get_cached_repo_tree(name, revision=folder.name, cache_dir=folder.parents[2])
    return {file.path: file.size for file in tree}


def _download_weights(name: str, folder: Path, overrides: Overrides) -> None:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    sizes = _sizes(name, folder)
    shards = choose_weights(sizes, indexed_files(folder), name)
    if not shards:
        raise CandelabraError(f"{name} has no .safetensors file{other_format(list(sizes))}")
    missing = [file for file in shards if not (folder / file).exists()]
    if not missing:
        return
    # Fail now, and not after gigabytes, if transformers refuses the checkpoint.
    open_source(folder, overrides).resolve()
    meters: dict[str, list[Any]] = {file: [] for file in missing}  # each file's progress bars; Xet makes two

    def fetch_shard(file: str) -> None:
        class Meter(tqdm):  # type: ignore[type-arg]
            """Counts bytes, and shows nothing."""

            def __init__(self, *args: Any, **options: Any) -> None:
                options.update(file=io.StringIO(), disable=False)
                super().__init__(*args, **options)
                meters[file].append(self)

        hf_hub_download(
            name, file, revision=folder.name, cache_dir=folder.parents[2], token=_token, tqdm_class=Meter
        )

    total = sum(sizes.get(file, 0) for file in missing)
    # The threads of this pool, unlike those of `snapshot_download`, do not hold up Ctrl-C.
    with ThreadPool(CONNECTIONS) as pool, _progress(f"downloading {name}", total) as show:
        jobs = pool.map_async(fetch_shard, missing, chunksize=1)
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
