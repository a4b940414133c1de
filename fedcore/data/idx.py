"""Folders of IDX files, as MNIST and its relatives are published."""

import gzip
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore.data.arrays import Part
from fedcore.errors import InvalidInput

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(
    r"(?P<set>.*?)(?P<split>train|t10k|test)(?:ing)?[-_.]?(?P<role>image|label)s?"
    r"(?:[-_.]idx\d?)?(?:[-_.]u?byte|[-_.]int)?(?:\.gz)?",
    re.IGNORECASE,
)


def is_idx(path: Path) -> bool:
    return not path.name.startswith(".") and _NAME.fullmatch(path.name) is not None


def read_idx(paths: Sequence[Path]) -> tuple[Part, Part | None]:
    """The training part and, if its files are there, the test part."""
    found: dict[tuple[str, str], Path] = {}
    sets = set()
    # A file that is there both plain and gzipped is read plain.
    for path in sorted(paths, key=lambda path: path.suffix.lower() != ".gz"):
        if name := _NAME.fullmatch(path.name.lower()):
            found["train" if name["split"] == "train" else "test", name["role"]] = path
            sets.add(str(path.parent / name["set"]))
    if len(sets) > 1:
        raise InvalidInput(
            f"The IDX files belong to several data sets ({', '.join(sorted(sets))}). "
            "Give the files of one."
        )

    def part(split: str) -> Part:
        for role in ("image", "label"):
            if (split, role) not in found:
                raise InvalidInput(
                    f"{paths[0].parent} has no IDX file of {split} {role}s. Add one, named like "
                    f"{split}-{role}s-idx{3 if role == 'image' else 1}-ubyte, gzipped or not."
                )
        images, labels = found[split, "image"], found[split, "label"]
        return Part(str(images), _read_array(images), _read_array(labels))

    return part("train"), part("test") if any(split == "test" for split, _ in found) else None


def _read_array(path: Path) -> NDArray[Any]:
    data = path.read_bytes()
    # Browsers unpack a download and keep its name, so the bytes decide, not the suffix.
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise InvalidInput(f"{path} is damaged ({error}). Copy it again.") from error
    if len(data) < 4 or data[:2] != b"\0\0" or data[2] not in _DTYPES or not data[3]:
        raise InvalidInput(f"{path} is not an IDX file: it starts with {data[:16]!r}.")
    dtype, start = np.dtype(_DTYPES[data[2]]), 4 + 4 * data[3]
    shape = [int.from_bytes(data[at : at + 4], "big") for at in range(4, start, 4)]
    expected = start + math.prod(shape) * dtype.itemsize
    if len(data) != expected:
        raise InvalidInput(
            f"{path} holds {len(data):,} bytes, but its header promises {expected:,}. "
            "Copy it again."
        )
    values = np.frombuffer(data, dtype, offset=start).reshape(shape)
    return values.astype(dtype.newbyteorder("="), copy=False)
