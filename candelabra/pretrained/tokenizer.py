"""The tokenizer and the chat templates, through transformers."""

from typing import Any

import transformers

from candelabra.pretrained.clean_copy import CleanCopy
from candelabra.pretrained.resolved import (
    ADDED_TOKENS,
    TOKENIZER,
    TOKENIZERS_CONFIG,
    VOCABULARY_FILES,
    Template,
)

TOKENIZER_CONFIG = "tokenizer_config.json"
FILES_READ = TOKENIZER, *VOCABULARY_FILES, TOKENIZER_CONFIG, "special_tokens_map.json", ADDED_TOKENS


def load_tokenizer(copy: CleanCopy, config: Any, is_exact: bool = False) -> Any:
    """`is_exact` says that we wrote tokenizer.json, so that transformers has nothing to repair in it."""
    if is_exact:
        with copy.blaming(TOKENIZER):
            return transformers.TokenizersBackend.from_pretrained(copy.folder)
    if not copy.names & {TOKENIZER, *VOCABULARY_FILES}:  # transformers would make one with no words
        return None
    pair = {"vocab.json", "merges.txt"}
    if copy.names & {TOKENIZER, *VOCABULARY_FILES} <= pair:  # there is nothing else, so both are needed
        for name in pair:
            copy.require(name in copy.names, name, f"it is missing, and so is {TOKENIZER}")
    # The architecture helps to choose the tokenizer's class, so another model's tokenizer goes by its own.
    kind = str(copy.json.get(TOKENIZERS_CONFIG, {}).get("model_type"))
    if kind != config.model_type and kind in transformers.CONFIG_MAPPING:
        with copy.blaming(TOKENIZERS_CONFIG):
            config = transformers.AutoConfig.for_model(kind)
    if config.model_type == "qwen3_5_text":  # transformers repairs the pattern of every other Qwen3.5
        config = transformers.AutoConfig.for_model("qwen3_5")
    with copy.blaming(*FILES_READ):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            copy.folder, config=config, trust_remote_code=False, mistral_format=False
        )
        # transformers puts the steps of the architecture's usual tokenizer in place of the file's. On a
        # vocabulary of another kind, those lose every space.
        if TOKENIZER in copy.names and not _keeps_spaces(tokenizer):
            as_written = transformers.TokenizersBackend.from_pretrained(copy.folder)
            tokenizer = as_written if _keeps_spaces(as_written) else tokenizer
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


def _keeps_spaces(tokenizer: Any) -> bool:
    return " " in tokenizer.decode(tokenizer.encode("hello world", add_special_tokens=False)).strip()


def find_templates(copy: CleanCopy, tokenizer: Any) -> dict[str, Template]:
    """The tokenizer's. Some multimodal checkpoints have one only for their processor."""
    found, holder = _named(tokenizer.chat_template, copy, TOKENIZER_CONFIG), TOKENIZER_CONFIG
    # A file of a named template makes transformers forget the default one in the tokenizer's config.
    if "default" not in found:
        found = _named(copy.json.get(holder, {}).get("chat_template"), copy, holder) | found
    if "default" not in found:
        holder = "chat_template.json"
        with copy.blaming(holder, "processor_config.json"):
            processor, _ = transformers.ProcessorMixin.get_processor_dict(copy.folder)
        found = _named(processor.get("chat_template"), copy, holder) | found

    def file_of(name: str) -> str:
        own = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
        return own if own in copy.names else holder

    return {name: Template(source, file_of(name)) for name, source in found.items()}


def with_bos(templates: dict[str, Template], tokenizer: Any) -> dict[str, Template]:
    """llama.cpp adds the BOS to a chat's prompt itself, so Unsloth's export takes it out of the template."""
    if tokenizer.bos_token is None or tokenizer.encode("")[:1] != [tokenizer.bos_token_id]:
        return templates
    return templates | {
        name: Template("{{ bos_token }}" + template.source, template.file)
        for name, template in templates.items()
        if "bos_token" not in template.source and tokenizer.bos_token not in template.source
    }


def _named(held: Any, copy: CleanCopy, file: str) -> dict[str, str]:
    """The templates by name, from any of the forms that a `chat_template` entry has."""
    if isinstance(held, list):  # the processor leaves this older form as it is
        held = {each["name"]: each["template"] for each in held}
    named = held if isinstance(held, dict) else {"default": held or ""}
    copy.require(all(isinstance(each, str) for each in named.values()), file, "`chat_template` is not text")
    return {name: source for name, source in named.items() if source.strip()}
