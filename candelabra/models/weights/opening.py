"""Chooses the reader of a saved model's weights."""

from candelabra.models.config import ModelConfig
from candelabra.models.weights.files import WeightFiles
from candelabra.models.weights.saved import SavedWeights
from candelabra.pretrained.sources.base import ModelSource
from candelabra.pretrained.sources.gguf_model import GgufModel


def open_weights(source: ModelSource, config: ModelConfig) -> WeightFiles:
    if not isinstance(source, GgufModel):
        return SavedWeights(source, config)
    from candelabra.models.weights.gguf.weights import GgufWeights  # the gguf package is slow to import

    return GgufWeights(source, config)
