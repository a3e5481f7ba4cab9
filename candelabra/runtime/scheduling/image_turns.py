"""Which image the ranks hold the embeddings of. They have room for one, so sequences take turns."""

from candelabra.comm.messages import ImageChunk
from candelabra.runtime.scheduling.sequence import Sequence


class ImageTurns:
    def __init__(self) -> None:
        self._held: tuple[bytes, int] | None = None  # its owner, and the picture's key
        self._reader: tuple[Sequence, int] | None = None  # the last one to be in it, and where it ends there
        self._wanted = False

    def begin_step(self) -> None:
        self._wanted = False

    def allow(self, seq: Sequence, count: int) -> int:
        """How many of these tokens can go ahead without making the tower do an image twice.

        Sequences ask from the oldest on. While one waits, no younger one begins an image.
        """
        reader, end = self._reader or (seq, 0)
        busy = reader is not seq and reader.computed < end
        for image, picture in seq.images_ahead(count):
            if (
                reader is seq
                and self._held == (seq.request.owner, picture.key)
                and image.start < seq.computed
            ):
                continue
            if busy or self._wanted:
                self._wanted = True
                return max(0, image.start - seq.computed)
        return count

    def image_chunks(self, seq: Sequence, count: int) -> list[ImageChunk]:
        """For a sequence that is about to advance by `count` tokens."""
        image_chunks = []
        for image, picture in seq.images_ahead(count):
            wanted = seq.request.owner, picture.key
            image_chunks.append(ImageChunk(seq.row, image, None if wanted == self._held else picture.pixels))
            self._held, self._reader = wanted, (seq, image.end)
        return image_chunks

    def leave(self, seq: Sequence) -> None:
        if self._reader and self._reader[0] is seq:
            self._reader = None
