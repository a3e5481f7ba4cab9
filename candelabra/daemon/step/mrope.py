"""M-RoPE: how far the time, row and column by which a token is rotated lie from its place in the sequence."""

from collections.abc import Iterable

from candelabra.comm.messages import Image


class MropeShifts:
    """The `Batch.shifts` of one sequence.

    An image's tokens all have the time of its first, and the text goes on after its longer side.
    """

    def __init__(self, images: Iterable[Image] = ()) -> None:
        self._axes: list[list[int]] = [[], [], []]  # up to the end of the last image
        self.last = 0  # from there on, for all three
        for image in images:
            for axis in self._axes:
                axis += [self.last] * (image.start - len(axis))
            times, rows, columns = self._axes
            tokens = range(image.end - image.start)
            times += [self.last - token for token in tokens]
            rows += [self.last - token + token // image.columns for token in tokens]
            columns += [self.last - token + token % image.columns for token in tokens]
            self.last += max(image.rows, image.columns) - len(tokens)

    def of(self, axis: int, start: int, count: int) -> list[int]:
        early = self._axes[axis][start : start + count]
        return early + [self.last] * (count - len(early))
