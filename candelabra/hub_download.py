"""Fetch the files of one repository from the Hugging Face hub, or do with the copy in a cache."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from candelabra import hub_cache, hub_client
from candelabra.errors import CandelabraError
from candelabra.gguf_choice import list_folder
from candelabra.hub_cache import Need, Snapshot
from candelabra.hub_client import Commit, cause_of, is_busy, is_offline
from candelabra.overrides import Place

log = logging.getLogger("candelabra")
PATIENCE_WITH_A_COPY, PATIENCE = 3, 30  # seconds to wait for the hub's first answer


class Content(Protocol):
    """What is wanted of a repository: a `Checkpoint`, or a `Gguf`."""

    @property
    def needs(self) -> Sequence[Need]:
        """Without these, a copy in a cache is of no use."""

    def fetch(self, commit: Commit) -> Path:
        """Returns the folder that holds it."""

    def extras(self, commit: Commit) -> list[str]:
        """Further files that `fetch` would bring."""

    def significant_extras(self, commit: Commit) -> list[str]:
        """Those of them that replies depend on."""


@dataclass
class Download:
    place: Place
    download_dir: str | None
    content_of: Callable[[Collection[str]], Content]  # what is wanted of a repository that has these files
    takes_excerpts: bool = False  # of GGUF files, where no weight will be read

    def run(self) -> tuple[Content, Snapshot]:
        """The hub's snapshot, or the cache's if the hub cannot be asked or its files cannot be fetched."""
        name, revision = self.place.name, self.place.revision
        cached = self._cached()
        content = self.content_of([file for each in cached for file in self._known_files(each)])
        copy = hub_cache.choose(cached, revision, content.needs)
        if copy and copy.commit == revision and self._is_complete(copy, content):
            return content, copy  # a commit never changes
        try:
            self._ask_hub(has_copy=bool(copy))
            if copy and not copy.is_at(revision):
                copy = None  # it stood in only for want of a hub that says which commit is meant
            commit = hub_client.find_commit(name, revision, self.download_dir)
            if (listed := self.content_of(commit.sizes)) is not content:
                content, copy = listed, None
            return content, Snapshot([content.fetch(commit)])
        except CandelabraError:
            raise
        except Exception as error:  # the HTTP client's errors differ between releases of huggingface_hub
            if not copy:
                raise self._explain(error, content) from None
            if not (is_offline(error) and copy.is_at(revision)):
                log.warning("%s: using %s from the cache, as %s", name, copy, cause_of(error))
            if absent := self._absent(copy, content.significant_extras):
                log.warning("%s: the cache lacks %s, so replies may differ", name, ", ".join(absent))
            return content, copy

    def _cached(self) -> list[Snapshot]:
        repositories = hub_cache.repositories(self.place.name, self.download_dir)
        excerpts = map(hub_cache.excerpts_of, repositories) if self.takes_excerpts else []
        return hub_cache.read_snapshots([*repositories, *excerpts])

    def _sizes(self, copy: Snapshot) -> dict[str, int] | None:
        return hub_client.listed_sizes(self.place.name, copy.commit, self.download_dir)

    def _known_files(self, copy: Snapshot) -> Collection[str]:
        return self._sizes(copy) or [file for folder in copy.folders for file in list_folder(folder)]

    def _ask_hub(self, has_copy: bool) -> None:
        try:
            hub_client.ask(
                self.place.name, self.place.revision, PATIENCE_WITH_A_COPY if has_copy else PATIENCE
            )
        except Exception as error:
            if has_copy or not is_busy(error):  # the download waits for a busy hub
                raise

    def _is_complete(self, copy: Snapshot, content: Content) -> bool:
        """Whether a download would add nothing to the cache that downloads go to."""
        own = hub_cache.repositories(self.place.name, self.download_dir)[0] / "snapshots" / copy.commit
        alone = Snapshot([own])
        return not alone.missing(content.needs) and self._absent(alone, content.extras) == []

    def _absent(self, copy: Snapshot, wanted: Callable[[Commit], list[str]]) -> list[str] | None:
        """The wanted files that the cache has not. None if it has no list of the commit's files."""
        if (sizes := self._sizes(copy)) is None:
            return None
        files = wanted(Commit(self.place.name, copy.folders[0], sizes))
        return [file for file in files if not any((each / file).exists() for each in copy.folders)]

    def _explain(self, error: Exception, content: Content) -> CandelabraError:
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
            held = f"{snapshots[0].folders[0].parents[1]} {hub_cache.describe(snapshots, content.needs)}"
            again = "" if is_offline(error) else ". The same command fetches the files that are still missing"
            return CandelabraError(
                f"{wanted} is not whole in the cache, and {cause_of(error)}. {held}{again}"
            )
        cache = hub_cache.repositories(name, self.download_dir)[0].parent
        return CandelabraError(
            f"{wanted} is not in the cache {cache}, and {cause_of(error)}. "
            "If it is elsewhere on this machine, give its folder, or its cache as --download-dir"
        )
