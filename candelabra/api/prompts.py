"""Turn text, token ids or a conversation into a prompt that the engine can trust.

This work is slow for long inputs: call it from a thread.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct
from tokenizers import Encoding

from candelabra.api.checkpoint import Checkpoint
from candelabra.api.reasoning import OPEN
from candelabra.api.template import ChatTemplate, Message
from candelabra.comm.messages import Capacity
from candelabra.errors import RequestError

PLACEHOLDER = "\U0010fffd"  # a private-use character


class Prompt(Struct, frozen=True, kw_only=True):
    tokens: list[int]
    text: str | None = None  # of a raw prompt that came as text
    chat: bool = False  # the reply is a text of its own, and may hold reasoning
    thinking: bool = False  # the reply begins inside its reasoning
    marks: tuple[int, ...] = ()


class Prompter:
    def __init__(self, checkpoint: Checkpoint, capacity: Capacity) -> None:
        self._tokenizer = checkpoint.tokenizer
        self._template = checkpoint.template
        self._capacity = capacity

    def raw(self, source: str | list[int], add_special_tokens: bool) -> Prompt:
        if isinstance(source, list):
            return Prompt(tokens=self._checked(source, "prompt"))
        tokens = self._encode(source, add_special_tokens, "prompt").ids
        return Prompt(tokens=self._checked(tokens, "prompt"), text=source)

    def chat(self, messages: list[Message], variables: dict[str, Any]) -> Prompt:
        if self._template is None:
            raise RequestError("this model has no chat template: use /v1/completions", "messages")
        text = self._template.render(messages, variables, add_generation_prompt=True)
        encoding = self._encode(text, False, "messages")  # a template writes its own special tokens
        tokens = self._checked(encoding.ids, "messages")
        marks: set[int | None] = set()
        with suppress(RequestError):  # marks are only hints, and a template may refuse part of a conversation
            marks.update(
                map(encoding.char_to_token, branch_points(self._template, messages, variables, text))
            )
        return Prompt(
            tokens=tokens,
            chat=True,
            thinking=text.rstrip().endswith(OPEN),
            marks=tuple(sorted(mark for mark in marks if mark)),
        )

    def _encode(self, text: str, add_special_tokens: bool, param: str) -> Encoding:
        # Tokenizing takes far more memory than the text, so refuse first what cannot possibly fit.
        if len(text) > self._capacity.max_model_len * self._tokenizer.longest_token:
            raise self._overflow(f"{len(text)} characters", param)
        return self._tokenizer.encode(text, add_special_tokens)

    def _checked(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise RequestError("the prompt is empty", param)
        if len(tokens) >= self._capacity.max_model_len:
            raise self._overflow(f"{len(tokens)} tokens", param)
        check_tokens(tokens, self._capacity.vocab, param)
        return tokens

    def _overflow(self, size: str, param: str) -> RequestError:
        return RequestError(
            f"this model's maximum context length is {self._capacity.max_model_len} tokens, "
            f"reply included, but the prompt has {size}",
            param,
            "context_length_exceeded",
        )


def check_tokens(tokens: Collection[int], vocab: int, param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab:
            raise RequestError(f"token id {token} is outside the vocabulary, 0 to {vocab - 1}", param)


def branch_points(
    template: ChatTemplate, messages: list[Message], variables: dict[str, Any], text: str
) -> Iterator[int]:
    """The places in `text` where later prompts are likely to part from it.

    They are found by rendering the conversation's beginnings: a search for a message's words can be misled.
    """

    def render(part: list[Message]) -> str:
        return template.render(part, variables, add_generation_prompt=False)

    users = [i for i, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        return

    # Other conversations share the system prompt, up to the first user's words.
    if messages[0]["role"] == "system":
        head = render([*messages[: users[0]], {"role": "user", "content": PLACEHOLDER}]).rpartition(
            PLACEHOLDER
        )[0]
        if text.startswith(head):
            yield len(head)

    # The next user message makes the template drop all the reasoning since this one.
    head = render(messages[: users[-1] + 1])
    if text.startswith(head) and (opening := text.find(OPEN, len(head))) >= 0:
        yield opening
        return
    if users[-1] + 1 < len(messages):
        head = render(messages)
    if text.startswith(head):
        yield len(head)
