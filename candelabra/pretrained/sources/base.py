"""What every way of saving a model provides."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

from candelabra.errors import CandelabraError
from candelabra.overrides import Overrides
from candelabra.pretrained.cache import read_resolved
from candelabra.pretrained.resolved import Resolved, SmallFiles, digest_of
from candelabra.pretrained.small_files import Folders
from candelabra.pretrained.sources.tensor_file import TensorFile
from candelabra.pretrained.tensor_info import TensorInfo


class ModelSource(ABC):
    """A model as it is saved: its config and tokenizer, and its tensors by their names.

    It needs no torch, so the main process and the ranks use the same class. Tensors are only located here,
    and their files are opened when they are first needed.
    """

    def __init__(self, path: Path, overrides: Overrides) -> None:
        self.path, self.overrides = path, overrides

    @property
    def config_folder(self) -> Path:
        return Path(self.overrides.config.name) if self.overrides.config else self.path

    def resolve(self, digest: str | None = None) -> Resolved:
        """Config, tokenizer, templates and defaults. With a digest, as they were when that was taken."""
        return read_resolved(Folders(str(self.path), self.overrides), self.small_files, digest)

    def digest(self) -> str:
        return digest_of(self.small_files())

    @abstractmethod
    def small_files(self) -> SmallFiles:
        """All that `resolve` reads."""

    @abstractmethod
    def has_weights(self) -> bool:
        """`candelabra check` also takes a model of which only the config has been downloaded."""

    @abstractmethod
    def open_tensor_files(self) -> list[TensorFile]: ...

    @cached_property
    def tensor_files(self) -> list[TensorFile]:
        return self.open_tensor_files()

    @cached_property
    def tensors(self) -> dict[str, TensorFile]:
        """The name of every tensor, with the file that holds it."""
        return {name: file for file in self.tensor_files for name in file.tensors}

    def file_of(self, name: str) -> TensorFile:
        if name not in self.tensors:
            raise CandelabraError(f"the checkpoint in {self.path} lacks the tensor {name}")
        return self.tensors[name]

    def info(self, name: str) -> TensorInfo:
        return self.file_of(name).tensors[name]

    def release(self) -> None:
        """The pages read so far stop counting as this process's memory. Views of them stay valid."""
        for file in self.tensor_files:
            file.release()
