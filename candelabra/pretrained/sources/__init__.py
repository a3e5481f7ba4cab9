"""Model sources: the ways in which a model may be saved. Each gives its config, tokenizer and tensors."""

from pathlib import Path

from candelabra.overrides import NO_OVERRIDES, Overrides
from candelabra.pretrained.gguf.files import is_gguf
from candelabra.pretrained.sources.base import ModelSource
from candelabra.pretrained.sources.folder import ModelFolder
from candelabra.pretrained.sources.gguf_model import GgufModel


def open_source(path: Path, overrides: Overrides = NO_OVERRIDES) -> ModelSource:
    """Every process opens a model here, so this is the one place that knows the kinds of source."""
    is_gguf_file = path.is_file() or (is_gguf(path.name) and not path.is_dir())
    return (GgufModel if is_gguf_file else ModelFolder)(path, overrides)
