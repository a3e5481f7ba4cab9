"""What the user puts in place of a checkpoint's own config, tokenizer and vision tower."""

from typing import Any

from msgspec import Struct


class Place(Struct, frozen=True):
    """Where files come from. `hub.fetch` turns a name on the hub into a folder."""

    name: str  # a folder's absolute path, or a name on the hub
    revision: str | None = None  # on the hub: a branch, a tag or a commit


class Overrides(Struct, frozen=True, kw_only=True):
    config: Place | None = None
    tokenizer: Place | None = None  # with its chat templates
    config_entries: dict[str, Any] = {}  # merged into config.json
    mmproj: str | None = None  # the absolute path of a GGUF model's vision tower; None looks beside it


NO_OVERRIDES = Overrides()
