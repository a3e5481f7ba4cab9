"""Ask transformers what a checkpoint's small files mean. No model class is used, and no checkpoint's code."""

import tempfile
from pathlib import Path
from typing import Any

import msgspec
import transformers

from candelabra.pretrained.clean_copy import CleanCopy
from candelabra.pretrained.model_config import CONFIG, entries_read, load_config, quantization_config
from candelabra.pretrained.resolved import (
    ADDED_TOKENS,
    TOKENIZER,
    VOCABULARY_FILES,
    Json,
    Resolved,
    SmallFiles,
    Template,
)

GENERATION, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
TOKENIZER_FILES = TOKENIZER, *VOCABULARY_FILES, TOKENIZER_CONFIG, "special_tokens_map.json", ADDED_TOKENS
PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json"


def resolve(folder: Path, files: SmallFiles) -> Resolved:
    """`folder` only names the files in errors."""
    with tempfile.TemporaryDirectory(prefix="candelabra-") as temporary:
        copy = CleanCopy(folder, files, Path(temporary))
        config = load_config(copy)
        written = copy.json[CONFIG]
        has_vision = bool(written.get("vision_config")) and not written.get("language_model_only")
        has_vision &= "vision_config" in entries_read(config)
        tokenizer, generation = _tokenizer(copy, config), _generation(copy)
        with copy.blaming(*sorted(copy.names)):
            text_config = entries_read(config.get_text_config())
            resolved = Resolved(
                model_type=config.model_type,
                text_config=text_config | {"tie_word_embeddings": _is_tied(config)},
                vision_config=entries_read(config.vision_config) if has_vision else None,
                image_token=entries_read(config).get("image_token_id"),
                image_processor=_image_processor(copy) if has_vision else None,
                quantization=quantization_config(copy),
                generation=generation,
                stop_tokens=_stop_tokens(copy, generation, tokenizer),
                tokenizer=None if tokenizer is None else tokenizer.backend_tokenizer.to_str(),
                special_tokens={} if tokenizer is None else tokenizer.special_tokens_map,
                templates={} if tokenizer is None else _templates(copy, tokenizer),
            )
            # What could not be stored or read back, such as a number of 100 digits, fails here by name.
            return msgspec.msgpack.decode(msgspec.msgpack.encode(resolved), type=Resolved)


def _is_tied(config: Any) -> bool:
    """A multimodal config may say so at either level. A head that differs from the embedding still wins."""
    return any(getattr(level, "tie_word_embeddings", False) for level in (config, config.get_text_config()))


def _tokenizer(copy: CleanCopy, config: Any) -> Any:
    if not copy.names & {TOKENIZER, *VOCABULARY_FILES}:  # transformers would make one with no words
        return None
    halves = {"vocab.json", "merges.txt"}
    for missing in halves - copy.names if copy.names & set(VOCABULARY_FILES) <= halves else ():
        copy.require(TOKENIZER in copy.names, missing, f"it is missing, and so is {TOKENIZER}")
    with copy.blaming(*TOKENIZER_FILES):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            copy.folder, config=config, trust_remote_code=False, mistral_format=False
        )
    name = type(tokenizer).__name__
    copy.require(tokenizer.is_fast, TOKENIZER_CONFIG, f"{name} cannot be expressed as a {TOKENIZER}")
    copy.require(
        not tokenizer.split_special_tokens, TOKENIZER_CONFIG, "`split_special_tokens` is not supported"
    )
    copy.require(
        tokenizer.vocab_size > len(tokenizer.all_special_ids),
        TOKENIZER if TOKENIZER in copy.names else TOKENIZER_CONFIG,
        f"{name} finds no vocabulary in this folder",
    )
    return tokenizer


def _templates(copy: CleanCopy, tokenizer: Any) -> dict[str, Template]:
    """The tokenizer's. Some multimodal checkpoints have one only for their processor."""
    found, holder = _named(tokenizer.chat_template, copy, TOKENIZER_CONFIG), TOKENIZER_CONFIG
    if not found:
        holder = "chat_template.json"
        with copy.blaming(holder, "processor_config.json"):
            processor, _ = transformers.ProcessorMixin.get_processor_dict(copy.folder)
        found = _named(processor.get("chat_template"), copy, holder)

    def file_of(name: str) -> str:
        own = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
        return own if own in copy.names else holder

    return {name: Template(source, file_of(name)) for name, source in found.items()}


def _named(held: Any, copy: CleanCopy, file: str) -> dict[str, str]:
    if isinstance(held, list):  # the processor leaves this older form as it is
        held = {each["name"]: each["template"] for each in held}
    named = held if isinstance(held, dict) else {"default": held or ""}
    copy.require(all(isinstance(each, str) for each in named.values()), file, "`chat_template` is not text")
    return {name: source for name, source in named.items() if source.strip()}


def _generation(copy: CleanCopy) -> Json:
    """Checkpoints from before generation_config.json have these entries in config.json."""
    with copy.blaming(GENERATION if GENERATION in copy.names else CONFIG):
        if GENERATION in copy.names:
            generation = transformers.GenerationConfig.from_pretrained(copy.folder)
        else:
            generation = transformers.GenerationConfig.from_model_config(dict(copy.json[CONFIG]))
        return {name: value for name, value in generation.to_dict().items() if value is not None}


def _stop_tokens(copy: CleanCopy, generation: Json, tokenizer: Any) -> list[int]:
    """Each of these sources is known to leave out a token that ends a turn.

    The config counts as it is written: its class's default is a token of some other vocabulary.
    """
    config = copy.json[CONFIG]
    sources = [(GENERATION, generation), (CONFIG, config), (CONFIG, config.get("text_config") or {})]
    tokens = set() if tokenizer is None else {tokenizer.eos_token_id} - {None}
    for file, entries in sources:
        ids = entries.get("eos_token_id")
        ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
        copy.require(all(type(each) is int for each in ids), file, "`eos_token_id` holds no token ids")
        tokens.update(ids)
    return sorted(tokens)


def _image_processor(copy: CleanCopy) -> Json | None:
    nested = copy.json.get("processor_config.json", {}).get("image_processor")
    if not nested and "preprocessor_config.json" not in copy.names:
        return None
    with copy.blaming(*PROCESSOR_FILES):
        processor = transformers.AutoImageProcessor.from_pretrained(
            copy.folder, trust_remote_code=False, backend="pil"
        )
        return dict(msgspec.json.decode(processor.to_json_string()))
