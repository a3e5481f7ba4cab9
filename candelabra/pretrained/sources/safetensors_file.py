"""One safetensors file."""

import msgspec

from candelabra.errors import CandelabraError
from candelabra.files import damaged
from candelabra.pretrained.sources.tensor_file import TensorFile
from candelabra.pretrained.tensor_info import TensorInfo

LONGEST_HEADER = 100_000_000  # bytes; the format's own limit


class SafetensorsFile(TensorFile):
    def _read_header(self) -> tuple[int, dict[str, TensorInfo]]:
        """It is a length in eight bytes, and then that much JSON."""
        if self.data[:4] == b"GGUF":
            raise CandelabraError(f"{self.path} is a GGUF file, whatever its name: let its name end in .gguf")
        size = 8 + int.from_bytes(self.data[:8], "little")
        if size > min(len(self.data), LONGEST_HEADER):
            raise damaged(self.path, "its header is cut short")
        try:
            header = msgspec.json.decode(self.data[8:size], type=dict[str, TensorInfo | None])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise damaged(self.path, f"in its header, {error}") from None
        return size, {name: info for name, info in header.items() if info and name != "__metadata__"}
