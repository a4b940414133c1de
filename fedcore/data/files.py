"""Reading a user's file, with an error that says what is wrong with it."""

import gzip
import io
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import chardet

from fedcore.data import limits
from fedcore.errors import InvalidInput

ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError)
UNICODE = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
_LEGACY = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("mac-roman", "cp850", "cp866", "koi8-r", "cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
"""Those that spreadsheets save in. With rarer ones to choose from, more guesses are wrong."""


def decoded(
    data: bytes, source: str, encoding: str | None = None, legacy: Sequence[str] = _LEGACY
) -> tuple[str, str]:
    """The text, and the encoding that it was read in."""
    if encoding is None:
        among = [*UNICODE, *legacy]
        found = chardet.detect(
            data, max_bytes=len(data) + 1, include_encodings=among, compat_names=False
        )
        encoding = found["encoding"] or "utf-8"
    try:
        return data.decode(encoding).lstrip("\ufeff"), encoding
    except (UnicodeError, LookupError) as error:
        raise InvalidInput(
            f"{source} is not a table or a text that fedcore can read: it is not {encoding} "
            f"throughout ({error}). Save it as UTF-8, or for a table set `encoding`."
        ) from None


def read_bytes(path: Path) -> bytes:
    """The file's content, unpacked if it is gzipped."""
    try:
        limits.check_bytes(path, path.stat().st_size)
        data = path.read_bytes() if path.is_file() else _read_stream(path)
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None
    try:
        # Browsers unpack a download and keep its name, so the bytes decide, not the suffix.
        return _unpacked(data, path) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"{path} is damaged ({error}). Copy it again.") from None


def _read_stream(path: Path) -> bytes:
    """A pipe or a device has no size, and may have no end."""
    data = io.BytesIO()
    with path.open("rb") as file:
        while data.write(file.read(1 << 20)):
            if data.tell() > limits.MAX_STREAM:
                raise InvalidInput(
                    f"{path} is over 1 GiB, the limit for a pipe. Save it as a file."
                )
    return data.getvalue()


def _unpacked(data: bytes, path: Path) -> bytes:
    """A large content is measured before it is kept, so that refusing it takes little memory."""
    with gzip.open(packed := io.BytesIO(data)) as file:
        start = file.read(limits.SMALL_BYTES)
        while file.read(1 << 22):
            limits.check_unpacked(path, file.tell(), packed.tell())
        if (size := file.tell()) == len(start):
            return start
        file.seek(0)
        return file.read(size)
