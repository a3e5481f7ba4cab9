"""A model as llama.cpp saves it: one GGUF file or its splits, perhaps with an mmproj and an MTP file."""

from functools import cached_property
from pathlib import Path

from candelabra.errors import CandelabraError
from candelabra.pretrained.gguf.files import Role, sidecars_of
from candelabra.pretrained.gguf.header import Header
from candelabra.pretrained.resolved import Resolved
from candelabra.pretrained.sources.base import ModelSource
from candelabra.pretrained.sources.gguf_file import GgufFile, open_splits
from candelabra.pretrained.sources.tensor_file import TensorFile


class GgufModel(ModelSource):
    """Its tensors have GGUF's own names. Where an MTP file repeats one of the model's, the model's counts."""

    @cached_property
    def splits(self) -> list[GgufFile]:
        return open_splits(self.path)

    @property
    def header(self) -> Header:
        return self.splits[0].header

    @cached_property
    def mmproj(self) -> list[GgufFile]:
        if self.overrides.mmproj:
            return open_splits(Path(self.overrides.mmproj))
        return self._beside(Role.MMPROJ)

    @cached_property
    def mtp(self) -> list[GgufFile]:
        files = self._beside(Role.MTP)
        own = {name for file in self.splits for name in file.tensors}
        for file in files:
            file.tensors = {name: info for name, info in file.tensors.items() if name not in own}
        return files

    def resolve(self, digest: str | None = None) -> Resolved:
        raise CandelabraError(f"the config in {self.path} cannot be read yet")

    def digest(self) -> str:
        raise CandelabraError(f"the config in {self.path} cannot be read yet")

    def has_weights(self) -> bool:
        return any(file.tensors for file in self.splits)

    def open_tensor_files(self) -> list[TensorFile]:
        return [*self.splits, *self.mmproj, *self.mtp]

    def _beside(self, role: Role) -> list[GgufFile]:
        names = sidecars_of(self.path.name, (path.name for path in self.path.parent.iterdir()), role)
        return open_splits(self.path.with_name(names[0])) if names else []
