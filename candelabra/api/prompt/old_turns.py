"""OpenAI's `truncation: "auto"`: leave out a conversation's oldest turns until it fits the context."""

from bisect import bisect_left
from collections.abc import Callable

from msgspec.structs import replace

from candelabra.api.http.errors import Overflow
from candelabra.api.prompt.attachments import with_old_input_marked
from candelabra.api.prompt.conversation import FILE, IMAGE, Conversation, Message, split_system
from candelabra.api.prompt.prompts import Prompt
from candelabra.arithmetic import round_up

REPLY_SHARE = 4  # the reply is sure of its token limit, up to one part in this many of the context
SLACK_SHARE = 4  # of the turns that would fit, up to one in this many goes too


def without_old_turns(
    conversation: Conversation, build: Callable[[Conversation], Prompt], window: int, max_tokens: int | None
) -> Prompt:
    """The system message, the user's last message and the latest turn stay, even if they do not fit."""
    most = window - max(min(window // REPLY_SHARE, window if max_tokens is None else max_tokens), 1)
    system, turns = split_system(with_old_input_marked(conversation).messages)
    question = max((place for place in range(len(turns)) if is_the_users_own(turns, place)), default=0)
    # A history may start at a message of the user's. After the last of those, an agent's rounds can go one
    # by one, each call together with its results.
    starts = [
        place
        for place, turn in enumerate(turns)
        if place and (is_the_users_own(turns, place) if place <= question else turn["role"] == "assistant")
    ]

    def starting_at(start: int) -> Conversation:
        task = [turns[question]] if start > question and turns[question]["role"] == "user" else []
        return replace(conversation, messages=[*system, *task, *turns[start:]])

    def if_it_fits(start: int) -> Prompt | None:
        try:
            prompt = build(starting_at(start))
        except Overflow:  # it was too long to be counted to its end
            return None
        return prompt if len(prompt.tokens) <= most else None

    if not starts:
        return build(conversation)
    if whole := if_it_fits(0):
        return whole
    first = bisect_left(starts, True, key=lambda start: if_it_fits(start) is not None)
    # Each new start means computing the whole prompt again. So the start moves in strides, and the next
    # several turns find their prefix in the cache.
    stride = 1 << max(((len(starts) - first) // SLACK_SHARE).bit_length() - 1, 0)
    return build(starting_at(starts[min(round_up(first, stride), len(starts) - 1)]))


def is_the_users_own(turns: list[Message], place: int) -> bool:
    """Agents send a tool's images and files as a user's message, right after its result."""
    turn, follows_a_result = turns[place], place > 0 and turns[place - 1]["role"] == "tool"
    has_attachments = IMAGE in turn["content"] or FILE in turn["content"]
    return turn["role"] == "user" and not (follows_a_result and has_attachments)
