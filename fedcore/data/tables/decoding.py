"""Which encoding a text file has."""

import codecs
import re

from fedcore.errors import InvalidInput, MissingExtra

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_LATIN = ("cp1252", "mac_roman", "cp850", "cp1250", "latin-1")
_USUAL_IN_LATIN = frozenset("äöüßéèêëàâçñáíîïóôúãõøåæÄÖÜÉÅØ°µ²€£\xa0čřšžěłśżąę")
_BINARY = re.compile(r"[\x01-\x08\x0e-\x19]")
_SAMPLE = 1 << 16


def as_utf8(data: bytes, source: str, encoding: str | None) -> tuple[bytes, list[str]]:
    """The file in UTF-8 with no byte-order mark, and a note if its encoding was a guess."""
    if data.isascii() and b"\0" not in data and encoding is None:
        return data, []
    stated = encoding or _evident(data)
    chosen = stated or _guess(data, source)
    try:
        text = data.decode(chosen)
    except (UnicodeError, LookupError) as error:
        raise InvalidInput(
            f"{source} is not {chosen} throughout ({error}). Set `encoding`, or save it as UTF-8."
        ) from None
    notes = [] if stated else [f"{source} is not UTF-8 and was read as {chosen}; see `encoding`."]
    return text.lstrip("\ufeff").encode(errors="replace"), notes


def _evident(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[0:_SAMPLE:2].count(0), data[1:_SAMPLE:2].count(0)
    if max(even, odd) > min(len(data), _SAMPLE) / 8 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8" if _decodes(data, "utf-8") else None


def _guess(data: bytes, source: str) -> str:
    if _BINARY.search(data[:_SAMPLE].decode("latin-1")):
        raise InvalidInput(
            f"{source} is not a table that fedcore can read. Save it as CSV, Parquet or xlsx."
        )
    runs = re.findall(rb"[\x80-\xff]+", data)[:_SAMPLE]
    if sum(map(len, runs)) < 1.5 * len(runs):
        # Lone accents in Latin text, too few for a statistical detector to judge.
        accents = b"".join(runs)
        usable = [encoding for encoding in _LATIN if _decodes(data, encoding)]
        return max(usable, key=lambda e: sum(c in _USUAL_IN_LATIN for c in accents.decode(e)))
    try:
        from charset_normalizer import from_bytes
    except ImportError:
        raise MissingExtra.of(f"Finding the encoding of {source}", "tables") from None
    best = from_bytes(data).best()
    return best.encoding if best else "latin-1"


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        data.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True
