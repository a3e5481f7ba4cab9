"""Images on their way from a conversation into a prompt."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated

from msgspec import Meta, Struct

from candelabra.api.http import limits
from candelabra.api.http.transport import Json
from candelabra.api.prompt.conversation import IMAGE, Message, split_at
from candelabra.api.prompt.images import Pictures, Scale
from candelabra.comm.messages import Image
from candelabra.errors import RequestError
from candelabra.limits import USUAL_PIXELS
from candelabra.runtime.request import Picture
from candelabra.settings import Settings

Positive = Annotated[int, Meta(ge=1)]


class Areas(Struct):
    """An image's least and greatest area in pixels, despite the names. The defaults are Qwen3.5's."""

    shortest_edge: Positive = 256 * 256
    longest_edge: Positive = 4096 * 4096


class ProcessorConfig(Struct):
    """What is read of preprocessor_config.json."""

    size: Areas | None = None
    min_pixels: Positive | None = None  # the older names
    max_pixels: Positive | None = None
    patch_size: Positive = 16
    merge_size: Positive = 2


class UndecodedImage(Struct, frozen=True):
    """An image in a prompt. It is decoded only once the prompt is known to fit."""

    start: int
    tokens: int
    url: str


class Vision:
    """Takes the images out of a conversation, makes room for them in its tokens, and decodes them."""

    def __init__(self, processor: ProcessorConfig, token: int | None, settings: Settings) -> None:
        """`token` is the placeholder that the template writes for an image."""
        areas = processor.size or Areas()
        most = settings.max_pixels or min(processor.max_pixels or areas.longest_edge, USUAL_PIXELS)
        least = min(settings.min_pixels or processor.min_pixels or areas.shortest_edge, most)
        self._pictures = Pictures(Scale(processor.patch_size * processor.merge_size, least, most))
        self._token, self._most = token, settings.max_images

    def check_count(self, count: int) -> None:
        if self._most is not None and count > self._most:
            raise RequestError(
                f"too many images: the prompt has {count}, and --limit-mm-per-prompt allows {self._most}",
                "messages",
            )
        limits.IMAGES.check(count, "messages")

    def check_image(self, url: str, number: int) -> None:
        """Raise unless a prompt has room for so many images, and this one's header is sound."""
        self.check_count(number)
        self._pictures.count_tokens(url)

    def take_out(self, messages: list[Message]) -> tuple[list[Message], list[str]]:
        """The messages with a number in place of each image's URL, and the URLs."""
        urls: list[str] = []

        def numbered(message: Message) -> Message:
            pieces = list(split_at(IMAGE, message["content"]))
            for index in range(1, len(pieces), 2):
                urls.append(pieces[index])
                pieces[index] = str(len(urls) - 1)
            return message | {"content": IMAGE.join(pieces)}

        return [numbered(message) for message in messages], urls

    def expand(
        self, tokens: list[int], marks: set[int], urls: list[str]
    ) -> tuple[list[int], set[int], list[UndecodedImage]]:
        """Repeat each image's placeholder for each of its tokens."""
        if not urls:
            return tokens, marks, []
        places = [place for place, token in enumerate(tokens) if token == self._token]
        if len(places) != len(urls):
            raise RequestError(f"the chat template shows {len(places)} of {len(urls)} images", "messages")
        counts = [self._pictures.count_tokens(url) for url in urls]
        limits.TOKENS.check(sum(counts), "messages")
        # added[i] is how many tokens the first i images add to the prompt.
        added = list(accumulate((count - 1 for count in counts), initial=0))
        expanded: list[int] = []
        for after, place, count in zip([-1, *places], places, counts, strict=False):
            expanded += tokens[after + 1 : place] + [tokens[place]] * count
        starts = (place + more for place, more in zip(places, added, strict=False))
        return (
            expanded + tokens[places[-1] + 1 :],
            {mark + added[bisect_left(places, mark)] for mark in marks},
            list(map(UndecodedImage, starts, counts, urls)),
        )

    def read(self, images: list[UndecodedImage], owner: bytes) -> tuple[tuple[Image, Picture], ...]:
        pictures = self._pictures.read_all([image.url for image in images], owner)
        return tuple(
            (Image(image.start, picture.rows, picture.columns), picture)
            for image, picture in zip(images, pictures, strict=True)
        )


def as_parts(messages: list[Message], urls: list[str]) -> tuple[list[Message], list[str]]:
    """Numbered images become the parts that templates read. The URLs follow the messages' order."""
    shown: list[str] = []

    def parts(content: str) -> Iterator[Json]:
        for index, piece in enumerate(content.split(IMAGE)):
            if index % 2:
                shown.append(urls[int(piece)])
                yield {"type": "image"}
            elif piece:
                yield {"type": "text", "text": piece}

    messages = [m | {"content": list(parts(m["content"]))} if IMAGE in m["content"] else m for m in messages]
    return messages, shown
