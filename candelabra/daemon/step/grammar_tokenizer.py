"""The form of a tokenizer that grammars run on."""

from typing import Any

import msgspec

SPACE_MARK = "\u2581"  # SentencePiece's spelling of a space
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}


def lossless(source: str, vocab: int) -> str:
    """A tokenizer's JSON without the steps that change a text, such as NFC or an added first space.

    Where a grammar leaves no choice, llguidance tokenizes the text ahead and allows only those tokens.
    They must spell that very text.
    """
    fields = msgspec.json.decode(source, type=dict[str, msgspec.Raw])  # the vocabulary is not parsed

    def steps(stage: Any, key: str) -> list[Any]:
        if stage and stage.get("type") == "Sequence":
            return [step for inner in stage[key] for step in steps(inner, key)]
        return [stage] if stage else []

    normalizer, splitter = (
        msgspec.json.decode(fields.get(name, b"null")) for name in ("normalizer", "pre_tokenizer")
    )
    # The steps that only respell a text for the vocabulary stay.
    respellings = [
        step if step.get("type") == "ByteLevel" else MARK_SPACES
        for step in steps(normalizer, "normalizers")
        if step.get("type") == "ByteLevel" or step.get("content") == SPACE_MARK
    ]
    splitters = [
        step | {"add_prefix_space": False} if step.get("type") == "ByteLevel" else step
        for step in steps(splitter, "pretokenizers")
    ]
    # Many fine-tunes add a padding token and leave the model as it is, which then cannot write it.
    added = [token for token in msgspec.json.decode(fields["added_tokens"]) if token["id"] < vocab]
    changes = {
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": respellings},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "truncation": None,
        "padding": None,
    }
    return msgspec.json.encode(fields | changes).decode()
