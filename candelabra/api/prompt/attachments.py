"""Decide what the model gets for each image and file, and for what it cannot be shown.

A client sends its whole history again at each turn, so one refusal of an old item would end the conversation
for good. Such an item leaves a note. Only the user's newest input is refused, as its sender can still change
it, and a reply that ignores it would mislead.
"""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from candelabra.api.http import limits
from candelabra.api.prompt.conversation import (
    FILE,
    IMAGE,
    REFUSAL,
    RESENT,
    Conversation,
    Message,
    image_text,
    note,
    paragraphs,
    split_at,
    split_system,
)
from candelabra.api.prompt.model_files import ModelFiles
from candelabra.api.prompt.template_adapter import without
from candelabra.errors import RequestError


class Attachments:
    """Those of one conversation. It is read from its end, so that the oldest give way at a limit."""

    def __init__(
        self, model_files: ModelFiles, has_vision: bool, owner: bytes, broken: Mapping[str, str]
    ) -> None:
        """`broken` says, by URL, what is wrong with the images that could not be decoded."""
        self._model_files, self._has_vision, self._owner = model_files, has_vision, owner
        self._broken = broken
        self._is_new = False  # the message being read
        self._images = self._files = self._characters = 0

    def resolve(self, conversation: Conversation) -> list[Message]:
        """In the result, the only marks are those of images that the model can see."""
        new, messages = newest_input(conversation), conversation.messages[:]
        for index, message in reversed(list(enumerate(messages))):
            self._is_new = index in new and RESENT not in message
            messages[index] = without(message, RESENT) | {"content": self._resolve(message["content"])}
        return without_images_in_system(messages)

    def _resolve(self, text: str) -> str:
        if REFUSAL in text:
            pieces = list(split_at(REFUSAL, text))
            if self._is_new:
                raise RequestError(pieces[1], "messages")
            text = "".join(pieces[::2])
        if self._is_new:
            self._model_files.vision.check_count(text.count(IMAGE) // 2)
        return self._replace(FILE, self._file, self._replace(IMAGE, self._image, text))

    def _replace(self, mark: str, show: Callable[[str], str], text: str) -> str:
        if mark not in text:
            return text
        pieces = list(split_at(mark, text))
        for index in reversed(range(1, len(pieces), 2)):
            try:
                pieces[index] = show(pieces[index])
            except RequestError as error:
                if self._is_new:
                    raise
                pieces[index] = note(str(error))
        return paragraphs(*pieces) if mark == IMAGE else "".join(pieces)

    def _image(self, url: str) -> str:
        if not self._has_vision:
            self._model_files.vision.check_count(1)  # a flag may be why
            raise RequestError("images are not supported: this is a text model", "messages")
        if self._broken and url in self._broken:  # hashing a URL takes time
            raise RequestError(self._broken[url], "messages")
        self._model_files.vision.check_image(url, self._images + 1)
        self._images += 1
        return image_text(url)

    def _file(self, marked: str) -> str:
        name, _, url = marked.partition("\n")
        try:
            limits.FILES.check(self._files + 1)
            self._files += 1
            text = self._model_files.files.read(url, self._owner)
            limits.FILE_TEXT.check(self._characters + len(text))
        except RequestError as error:
            raise RequestError(f"the file {name} cannot be read: {error}", "messages", error.code) from None
        self._characters += len(text)
        # The user did not write it, so its tags stay text, as those in a tool's result do.
        return self._model_files.tokenizer.quote_tags(f"<file name={name}>\n{text}\n</file>")


def newest_input(conversation: Conversation) -> range:
    """The indices of the user's last message, and of the system prompt too if that message is the first.

    A message right after a tool's result does not count: agents put there what the tool has returned.
    """
    turns = [(index, m["role"]) for index, m in enumerate(conversation.messages) if m["role"] != "system"]
    if conversation.ending == "continue" and turns and turns[-1][1] == "assistant":
        turns.pop()
    match turns:
        case [(last, "user")]:
            return range(last + 1)
        case [*_, (_, "user" | "assistant"), (last, "user")]:
            return range(last, last + 1)
    return range(0)


def with_old_input_marked(conversation: Conversation) -> Conversation:
    """For a conversation that may lose its first turns, without which older input would pass for new."""
    new, messages = newest_input(conversation), enumerate(conversation.messages)
    return replace(
        conversation, messages=[m if index in new else m | {RESENT: True} for index, m in messages]
    )


def without_images_in_system(messages: list[Message]) -> list[Message]:
    """Qwen's templates refuse those, so they follow the system message as a message of the user's."""
    leading, turns = split_system(messages)
    if not any(IMAGE in message["content"] for message in leading):
        return messages
    pieces = list(split_at(IMAGE, paragraphs(*(message["content"] for message in leading))))
    system = {"role": "system", "content": paragraphs(*pieces[::2])}
    return [system, {"role": "user", "content": "".join(map(image_text, pieces[1::2]))}, *turns]
