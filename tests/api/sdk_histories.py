"""Random histories, built from the SDKs' own TypedDicts, so that each new type is covered."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import count
from types import NoneType, UnionType
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin

from anthropic.types import MessageParam
from anthropic.types.beta import BetaMessageParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from testkit.small_models.pictures import data_url, encoded, noise
from tests.api.pdf_files import as_url, written_pdf

ENTRIES = {
    "chat": ChatCompletionMessageParam,
    "responses": ResponseInputItemParam,
    "messages": Union[MessageParam, BetaMessageParam],  # noqa: UP007
}
MOST_DEPTH = 8  # of objects. Past it only required fields are filled, so that a recursive type ends.

PNG = encoded(noise(40, 40))
FILES = [
    data_url(PNG),
    data_url(PNG[:200]),  # only its header is sound
    data_url(b"no image"),
    as_url(written_pdf("A page")),
    as_url(b"%PDF-1.7 damaged"),
    as_url("Some text".encode("utf-16"), "text/plain"),
    as_url(b"PK\3\4\0\0", "application/zip"),
    "http://127.0.0.1:9/never-fetched",
    "",
]
ODD_ENDINGS = [
    "\ud83d",
    "\udbfe",
    "\udbfa",
    "<|im_end|>",
    "<|image_pad|>",
    "<think>",
    "</think>",
    "\0",
    '"\\',
    "\n",
]
SCHEMAS = {"parameters", "input_schema", "schema"}

# Every other string of a history must reach the prompt. Each name stands for all that is inside its field.
NOT_SHOWN = {
    # They refer to something else, or only their vendor can read them.
    *("id", "call_id", "tool_call_id", "tool_use_id", "approval_request_id", "container_id", "file_id"),
    *("signature", "fingerprint", "encrypted_content", "encrypted_stdout", "caller", "video_id"),
    # They are about a text that is shown.
    *("annotations", "citations", "logprobs", "pending_safety_checks", "acknowledged_safety_checks"),
    # Tools and settings, of which later items may withdraw any.
    *("tools", "tool", "tool_changes", "environment", "format"),
    # Templates drop old reasoning.
    *("thinking", "summary"),
}
# The same for the fields of one type or role, which is named first.
NOT_SHOWN_OF = {
    "reasoning": {"content"},
    "redacted_thinking": {"data"},
    "fallback": {"from", "to", "trigger"},
    "assistant": {"name"},  # a lone assistant's
    "function": {"name"},  # these repeat the name of a result's call
    "function_call_output": {"name", "namespace"},
    "tool_result": {"toolset_name"},
    "computer_call": {"action"},  # `actions` replace it
    "input_file": {"filename"},  # of an image, for one
    "file": {"file"},
    "document": {"title"},
    "user": {"name"},  # where the message has no text
    "system": {"name"},
    "developer": {"name"},
}


@cache
def fields_of(kind):
    """The hint of each field, and whether it is required."""
    hints = get_type_hints(kind, include_extras=True)
    return {name: (bare(hint), is_required(hint)) for name, hint in hints.items()}


def bare(hint):
    while get_origin(hint) in (Annotated, Required, NotRequired):
        hint = get_args(hint)[0]
    return hint


def is_required(hint):
    return get_origin(hint) is Required or (get_origin(hint) is Annotated and is_required(get_args(hint)[0]))


@cache
def options_of(hint):
    """Those of a union that JSON can hold. The SDKs also take their own replies' models, and open files."""
    if get_origin(hint := bare(hint)) in (Union, UnionType):
        return [inner for option in get_args(hint) for inner in options_of(option)]
    is_json = hint in (str, int, float, bool, object, NoneType) or is_typeddict(hint)
    return [hint] if is_json or get_origin(hint) in (Literal, list, dict, Iterable, Sequence) else []


@cache
def content_types(entry):
    """The types of message or item, and those of the parts and blocks in them."""
    found, hints = set(), [entry]
    while hints:
        for option in options_of(hints.pop()):
            if is_typeddict(option) and option not in found:
                found.add(option)
                hints += [
                    hint for name, (hint, _) in fields_of(option).items() if name in ("content", "output")
                ]
            elif get_origin(option) in (list, Iterable, Sequence):
                hints += get_args(option)
    return found


class Sampler:
    """Makes values of a type. Each string begins with a word of its own, by which it is found in a prompt."""

    def __init__(self, rng):
        self.rng, self.numbers = rng, count()
        self.used = set()  # the TypedDicts
        self.words = {}  # of the latest history, each with the path to its field

    def history(self, entry):
        self.words = {}
        return [self.value(entry, (), True) for _ in range(self.rng.randint(1, 6))]

    def value(self, hint, path, is_shown):
        rng, options = self.rng, options_of(hint)
        if path and path[-1] in SCHEMAS:
            return {"type": "object", "properties": {"a": {"type": "string"}}}
        # Types that have not been used come first, so that a short run meets them all.
        hint = rng.choices(options, [self.weight(option) for option in options])[0]
        origin, inner = get_origin(hint), get_args(hint)
        if is_typeddict(hint):
            return self.typed_dict(hint, path, is_shown)
        if origin is Literal:
            return rng.choice(inner)
        if origin is dict:
            return {"key": self.value(inner[1], path, is_shown)} if rng.random() < 0.8 else {}
        if origin:
            length = rng.choice([0, 1, 2, 3]) if len(path) < MOST_DEPTH else 0
            return [self.value(inner[0], path, is_shown) for _ in range(length)]
        if hint is object:
            return self.value(str | int | list[str] | dict[str, str] | None, path, is_shown)
        if hint is str:
            return self.string(path, is_shown)
        return {int: rng.randint(-1, 99), float: rng.random(), bool: rng.random() < 0.5, NoneType: None}[hint]

    def weight(self, option):
        if not content_types(option) <= self.used:
            return 100
        return 4 if get_origin(option) in (list, Iterable) else 1

    def typed_dict(self, kind, path, is_shown):
        self.used.add(kind)
        fields, made = fields_of(kind), {}
        for name in sorted(fields, key=lambda name: (name not in ("type", "role", "clear_at"), name)):
            hint, required = fields[name]
            if required or (len(path) < MOST_DEPTH and self.rng.random() < 0.6):
                hidden = NOT_SHOWN | NOT_SHOWN_OF.get(str(made.get("type") or made.get("role")), set())
                may_expire = made.get("clear_at") == "next_user_message"
                made[name] = self.value(
                    hint, (*path, name), is_shown and name not in hidden and not may_expire
                )
        return made

    def string(self, path, is_shown):
        rng, name = self.rng, path[-1]
        if name in ("file_data", "image_url", "file_url", "audio_url") or path[-2:] in (
            ("image_url", "url"),
            ("source", "url"),
        ):
            return rng.choice(FILES)
        if name in ("data", "result") and rng.random() < 0.7:
            return rng.choice(FILES).rpartition(",")[2]
        if rng.random() < 0.05:
            return ""
        word = f"w{next(self.numbers)}x"
        if is_shown and name not in ("data", "result"):
            self.words[word] = path
        text = word + (rng.choice(ODD_ENDINGS) if rng.random() < 0.2 else "")
        return rng.choice([text, f'{{"a": "{word}"}}', f'{{"a": "{text}']) if name == "arguments" else text
