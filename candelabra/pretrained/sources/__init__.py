"""Model sources: the ways in which a model may be saved. Each gives its config, tokenizer and tensors."""

from pathlib import Path

from candelabra.overrides import NO_OVERRIDES, Overrides
from candelabra.pretrained.sources.base import ModelSource
from candelabra.pretrained.sources.folder import ModelFolder


def open_source(path: Path, overrides: Overrides = NO_OVERRIDES) -> ModelSource:
    """Every process opens a model here, so this is the one place that knows the kinds of source."""
    return ModelFolder(path, overrides)
