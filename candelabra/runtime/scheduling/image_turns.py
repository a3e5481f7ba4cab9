"""The ranks have room for the embeddings of one image, so sequences with images take turns."""

from candelabra.comm.messages import ImageChunk
from candelabra.runtime.scheduling.sequence import Sequence


class ImageTurns:
    """Knows which image the ranks hold, and keeps other images out until its sequence is through it."""

    def __init__(self) -> None:
        self._held: tuple[bytes, int] | None = None  # the image's owner, and the picture's key
        self._reader: Sequence | None = None  # the last sequence to read it
        self._end = 0  # of the image, in that sequence
        self._is_awaited = False  # an older sequence had to stop before an image in this step

    def begin_step(self) -> None:
        self._is_awaited = False

    def allow(self, seq: Sequence, count: int) -> int:
        """How many of these tokens can go ahead without making the vision tower encode an image twice.

        Sequences ask from the oldest on. While one waits, no younger one begins an image.
        """
        reader, start = self._reader or seq, seq.num_computed_tokens
        is_taken = reader is not seq and reader.num_computed_tokens < self._end
        for image, picture in seq.images_ahead(count):
            is_held = reader is seq and self._held == (seq.request.owner, picture.key)
            if is_held and image.start < start:  # it goes on with the image that it began
                continue
            if is_taken or self._is_awaited:
                self._is_awaited = True
                return max(0, image.start - start)
        return count

    def take(self, seq: Sequence, count: int) -> list[ImageChunk]:
        """What the ranks must know of the images in the sequence's next `count` tokens."""
        chunks = []
        for image, picture in seq.images_ahead(count):
            wanted = seq.request.owner, picture.key
            chunks.append(ImageChunk(seq.row, image, None if wanted == self._held else picture.pixels))
            self._held, self._reader, self._end = wanted, seq, image.end
        return chunks

    def leave(self, seq: Sequence) -> None:
        if self._reader is seq:
            self._reader = None
