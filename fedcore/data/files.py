"""Reading a user's file, with an error that says what is wrong with it."""

import gzip
import zlib
from pathlib import Path

from fedcore.errors import InvalidInput


def read_bytes(path: Path) -> bytes:
    """The file's content, unpacked if it is gzipped."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None
    try:
        # Browsers unpack a download and keep its name, so the bytes decide, not the suffix.
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"{path} is damaged ({error}). Copy it again.") from None
