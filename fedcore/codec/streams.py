"""Where bytes come from and go to: memory, files, pipes and sockets."""

import io
from typing import Protocol

from fedcore.errors import CodecError


class Readable(Protocol):
    def read(self, size: int, /) -> bytes | None: ...


class Writable(Protocol):
    def write(self, data: memoryview, /) -> int | None: ...


class ByteSource(Protocol):
    def take(self, size: int) -> memoryview:
        """Exactly the next `size` bytes."""

    def skip(self, size: int) -> None: ...


class MemorySource:
    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        try:
            self._rest = memoryview(data).cast("B")
        except TypeError:
            raise CodecError(
                f"decode takes contiguous bytes, not {type(data).__name__}. For a file, use read."
            ) from None

    @property
    def remaining(self) -> int:
        return len(self._rest)

    def take(self, size: int) -> memoryview:
        if size > len(self._rest):
            raise truncated()
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def skip(self, size: int) -> None:
        self.take(size)


class FileSource:
    """Never reads past the message, so that another can follow it on the same stream."""

    def __init__(self, file: Readable) -> None:
        if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
            raise CodecError(f"read takes a file opened with 'rb', not {type(file).__name__}.")
        self._file = file

    def take(self, size: int) -> memoryview:
        parts = []
        while size:
            part = self._file.read(size)
            if not part:
                raise truncated()
            parts.append(part)
            size -= len(part)
        return memoryview(b"".join(parts))

    def skip(self, size: int) -> None:
        if isinstance(self._file, io.IOBase) and self._file.seekable():
            self._file.seek(size - 1, io.SEEK_CUR)
            size = 1  # a seek past the end succeeds, where a read does not
        self.take(size)


def write_all(file: Writable, data: memoryview) -> None:
    """Unbuffered files and sockets may take only part of a write."""
    while data:
        written = file.write(data)
        if written is None and not isinstance(file, io.RawIOBase):
            return  # a plain sink that takes everything and keeps no count
        if not written:
            raise CodecError("The stream takes no more bytes. Put it in blocking mode.")
        data = data[written:]


def truncated() -> CodecError:
    return CodecError("The encoded tensors end too early. Fetch or write them again.")
