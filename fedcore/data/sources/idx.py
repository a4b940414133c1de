"""IDX files, as MNIST and its relatives are published, and the digits that fedcore ships."""

import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from msgspec.structs import replace
from numpy.lib import format as npy
from numpy.typing import NDArray

from fedcore.data import limits
from fedcore.data.files import read_bytes
from fedcore.data.sources.part import Part
from fedcore.data.tables.options import TableOptions
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput

_DIGITS = Path(__file__).parent.parent / "embedded" / "digits.csv.gz"
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(
    r"(?!\.)(?P<set>.*?)(?P<split>train|t10k|test)(?:ing)?[-_.]?(?P<role>image|label)s?"
    r"(?:[-_.]idx\d?)?(?:[-_.]u?byte|[-_.]int)?(?:\.gz)?"
)


def read_digits() -> list[Part]:
    table = np.loadtxt(io.BytesIO(read_bytes(_DIGITS)), np.float32, delimiter=",")
    credit = "The data are UCI's 1,797 handwritten digits, by E. Alpaydin and C. Kaynak (1998)."
    part = _images("digits", table[:, :64].reshape(-1, 8, 8), table[:, 64])
    return [replace(part, table=replace(part.table, notes=(credit,)))]


def is_idx(path: Path) -> bool:
    return _NAME.fullmatch(path.name.lower()) is not None and path.is_file()


def read_idx(paths: Sequence[Path]) -> list[Part]:
    """The training part and the test part of one data set, as far as their files are there."""
    found: dict[tuple[str, str], Path] = {}
    sets = set()
    # A file that is there both plain and gzipped is read plain.
    for path in sorted(paths, key=lambda path: path.suffix.lower() != ".gz"):
        if name := _NAME.fullmatch(path.name.lower()):
            found["train" if name["split"] == "train" else "test", name["role"]] = path
            sets.add(name["set"])
    if len(sets) > 1 or len({path.name for path in paths}) < len(paths):
        raise InvalidInput(
            f"The IDX files belong to several data sets: {listed(paths)}. Give the files of one."
        )
    parts = []
    for split in sorted({split for split, _ in found}):
        for role, rank in (("image", 3), ("label", 1)):
            if (split, role) not in found:
                raise InvalidInput(
                    f"{paths[0].parent} has no IDX file of {split} {role}s. Add one, named like "
                    f"{split}-{role}s-idx{rank}-ubyte, gzipped or not."
                )
        images, labels = found[split, "image"], found[split, "label"]
        part = _images(str(images), read_array(images), read_array(labels))
        parts.append(replace(part, name=str(images.parent), is_test=split == "test"))
    return parts


def read_array(path: Path) -> NDArray[Any]:
    """The array in an IDX or .npy file."""
    data = read_bytes(path)
    if data.startswith(b"\x93NUMPY"):
        return read_npy(io.BytesIO(data), len(data), str(path))
    if len(data) < 4 or data[:2] != b"\0\0" or data[2] not in _DTYPES or not data[3]:
        raise InvalidInput(f"{path} is not an IDX file: it starts with {data[:16]!r}.")
    dtype, start = np.dtype(_DTYPES[data[2]]), 4 + 4 * data[3]
    shape = [int.from_bytes(data[at : at + 4], "big") for at in range(4, start, 4)]
    limits.array_bytes(path, shape, dtype.itemsize)
    if len(data) != (expected := start + math.prod(shape) * dtype.itemsize):
        raise _wrong_size(path, len(data), expected)
    values = np.frombuffer(data, dtype, offset=start).reshape(shape)
    return values.astype(dtype.newbyteorder("="), copy=False)


def read_npy(file: IO[bytes], size: int, what: str) -> NDArray[Any]:
    """NumPy takes the memory that a header declares before it reads a value, so that is checked."""
    try:
        short = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise InvalidInput(
                f"{what} holds Python objects, which are never unpickled. Save plain arrays."
            )
        limits.array_bytes(what, shape, dtype.itemsize)
        if size < (expected := file.tell() + math.prod(shape) * dtype.itemsize):
            raise _wrong_size(what, size, expected)
        file.seek(0)
        return np.asarray(npy.read_array(file, allow_pickle=False))
    except InvalidInput:
        raise
    except (ValueError, TypeError, EOFError, RecursionError, TokenError) as error:
        raise InvalidInput(f"{what} is not a plain array ({error}). Save it again.") from None


def _wrong_size(what: object, size: int, expected: int) -> InvalidInput:
    return InvalidInput(
        f"{what} holds {size:,} bytes, but its header promises {expected:,}. Copy it again."
    )


def _images(source: str, x: NDArray[Any], y: NDArray[Any]) -> Part:
    part = Part.of_arrays(source, source, x, {"label": y}, TableOptions())
    if y.dtype.kind == "f" and (y % 1).any():
        return part
    return replace(part, classes=tuple(str(int(label)) for label in np.unique(y)))
