"""Reading a user's file, with an error that says what is wrong with it."""

import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path

import chardet

from fedcore.errors import InvalidInput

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
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None
    try:
        # Browsers unpack a download and keep its name, so the bytes decide, not the suffix.
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"{path} is damaged ({error}). Copy it again.") from None
