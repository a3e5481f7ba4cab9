"""Which GGUF model the user means, among the files of a folder or a repository."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from candelabra.errors import CandelabraError
from candelabra.pretrained.gguf.files import SPLIT, is_gguf, models_among, quant_of, splits_of
from candelabra.units import show_size

Listing = Mapping[str, int]  # each file's size, by its path within the folder or the repository


def list_folder(folder: Path) -> Listing:
    """Its files of weights, and those of its subfolders, where large quants are kept."""
    sizes = {}
    for path in *folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*"):
        with suppress(OSError):
            # A link that leads nowhere is listed, so that opening it says so.
            if (is_gguf(path.name) or path.suffix == ".safetensors") and not path.is_dir():
                sizes[path.relative_to(folder).as_posix()] = path.stat().st_size if path.exists() else 0
    return sizes


def holds_only_gguf(names: Collection[str]) -> bool:
    """Safetensors come first, unless they lie deeper. GGUF uploads may have a config.json too."""
    depths = [name.count("/") for name in names if is_gguf(name)]
    others = (name.count("/") for name in names if name.endswith(".safetensors"))
    return bool(depths) and all(depth > min(depths) for depth in others)


def stem_of(name: str) -> str:
    """A model's name without the number of its split, and without `.gguf`."""
    return split["stem"] if (split := SPLIT.fullmatch(name)) else re.sub(r"(?i)\.gguf$", "", name)


@dataclass(frozen=True)
class Quant:
    """What the user named: a quant, a file or a subfolder. An empty name asks for the only model."""

    name: str
    listing: Callable[[Path], Listing] = list_folder  # of a folder, whether or not all its files are there

    def choose(self, files: Listing, place: Path | str) -> str:
        """The model's first file. `place` is for errors."""
        found = self._matches(files)
        if len(found) == 1:
            return found[0]
        if not (models := _distinct(models_among(files), files)):
            others = ", ".join(sorted(filter(is_gguf, files)))
            raise CandelabraError(f"{place} holds no GGUF model" + (f", only {others}" if others else ""))
        named = f" `{self.name}`" if self.name else ""
        fault = f"{len(found)} GGUF models{named}" if found else f"no GGUF model{named}"
        raise CandelabraError(
            f"{place} holds {fault}. Give --f one of these: {_with_sizes(found or models, files)}"
        )

    def missing_from(self, folder: Path) -> str | None:
        """What a snapshot in a cache lacks of this model."""
        files = self.listing(folder)
        found = self._matches(files)
        if len(found) == 1 and (folder / found[0]).exists():
            return next((name for name in splits_of(found[0]) if not (folder / name).exists()), None)
        others = _with_sizes(models_among(list_folder(folder)), files)
        if not others:
            return self.name or "a GGUF model"
        return f"{self.name or 'a quant being named'}; give --f one of these: {others}"

    def _matches(self, files: Listing) -> list[str]:
        return _distinct(next(filter(None, self._readings(files)), []), files)

    def _readings(self, files: Listing) -> Iterator[list[str]]:
        """The models that the name may mean, from the strictest reading of it to the loosest."""
        models = models_among(files)
        if not self.name:
            yield models
            return
        # A file that is named in full is taken whatever it seems to be. Its header then says what it is.
        path = PurePosixPath(self.name.replace("\\", "/")).as_posix()
        wanted, names = _spelled(path), list(filter(is_gguf, files))
        yield [splits_of(path)[0]] if path in names else []
        yield [splits_of(name)[0] for name in names if f"/{_spelled(name)}".endswith(f"/{wanted}")]
        yield [name for name in models if _spelled(name).startswith(f"{wanted}/")]
        # Unsloth's UD- quants stand in for plain ones that the repository lacks.
        for quant in wanted, f"UD-{wanted}":
            same = [name for name in models if _spelled(quant_of(name) or "") == quant]
            yield [name for name in same if _spelled(stem_of(name)).endswith(quant)]
            yield same
        # Some uploads have names of their own for their quants.
        word = re.compile(rf"(^|[-./]){re.escape(wanted)}([-./]|$)")
        yield [name for name in models if word.search(_spelled(name))]


def _spelled(name: str) -> str:
    return name.upper().replace("FP16", "F16").replace("FP32", "F32")


def _distinct(models: list[str], files: Listing) -> list[str]:
    """One of each model that is there both split and merged: the form that is whole, or else the first."""
    by_stem: dict[str, str] = {}
    for name in sorted(models, key=lambda name: (not all(each in files for each in splits_of(name)), name)):
        by_stem.setdefault(stem_of(name), name)
    return list(by_stem.values())


def _with_sizes(models: list[str], files: Listing) -> str:
    """From the smallest to the largest. Each goes by its quant, unless another has the same."""
    sizes = {name: sum(files.get(each, 0) for each in splits_of(name)) for name in models}
    counts = Counter(map(quant_of, models))
    labels = {name: quant if (quant := quant_of(name)) and counts[quant] == 1 else name for name in models}
    return ", ".join(
        f"{labels[name]} ({show_size(sizes[name])})" for name in sorted(sizes, key=sizes.__getitem__)
    )
