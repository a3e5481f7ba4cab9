"""A model as transformers saves it: a folder of config.json, a tokenizer and safetensors."""

from functools import partial

from candelabra.pretrained.resolved import SmallFiles
from candelabra.pretrained.small_files import read_small_files
from candelabra.pretrained.sources.base import ModelSource
from candelabra.pretrained.sources.safetensors_file import SafetensorsFile
from candelabra.pretrained.sources.tensor_file import TensorFile
from candelabra.pretrained.tensor_names import decoder_prefix, usual_name
from candelabra.weight_files import weight_files


class ModelFolder(ModelSource):
    def small_files(self) -> SmallFiles:
        return read_small_files(self.path, self.overrides)

    def has_weights(self) -> bool:
        return any(self.path.glob("*.safetensors"))

    def open_tensor_files(self) -> list[TensorFile]:
        files: list[TensorFile] = [SafetensorsFile(path) for path in weight_files(self.path)]
        decoder = decoder_prefix(name for file in files for name in file.tensors)
        for file in files:
            file.rename(partial(usual_name, decoder=decoder))
        return files
