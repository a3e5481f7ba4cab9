"""What a file's header says of one tensor."""

from typing import Annotated

import msgspec


class TensorInfo(msgspec.Struct, gc=False):
    # The defaults are for safetensors' `__metadata__`, which sits among the tensors.
    dtype: str = ""
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()  # outermost first
    data_offsets: tuple[int, int] = (0, 0)  # start and stop, counted from the end of the header

    @property
    def nbytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]
