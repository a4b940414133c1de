"""From what a user typed to the files it means, and from those to parts."""

import glob
import re
from collections.abc import Sequence
from itertools import takewhile
from os import PathLike
from pathlib import Path, PurePath

from msgspec.structs import replace

from fedcore.data.sources.archives import read_hdf5, read_npz
from fedcore.data.sources.idx import is_idx, read_idx
from fedcore.data.sources.part import Part
from fedcore.data.tables.formats import read_table
from fedcore.data.tables.options import TableOptions
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput

_HDF5 = {".h5", ".hdf5", ".hdf"}
_SUFFIXES = _HDF5 | {".npz", ".csv", ".tsv", ".tab", ".data", ".dat", ".txt", ".jsonl"}
_SUFFIXES |= {".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods"}
# Hidden files, the lock files of an open workbook, and what comes with a download.
_NO_DATA = re.compile(r"[.~].*|(readme|licen[cs]e)\b.*|.*\.(names|md)", re.IGNORECASE)


def read_paths(
    given: Sequence[str | PathLike[str]], label: str | None, options: TableOptions, notes: list[str]
) -> list[Part]:
    paths = sorted(path for entry in given for path in _expand(entry, notes))
    if images := [path for path in paths if is_idx(path)]:
        parts, skipped = read_idx(images), [path for path in paths if path not in images]
    else:
        skipped = [path for path in paths if _NO_DATA.fullmatch(path.name) and len(paths) > 1]
        paths = [path for path in paths if path not in skipped]
        if len({path.resolve() for path in paths}) < len(paths):
            raise InvalidInput(f"A file is listed twice in {listed(paths)}. List each file once.")
        parts = [part for path in paths for part in _read(path, label, options)]
    if skipped:
        notes.append(f"Not read as data: {listed(skipped)}.")
    return parts


def short_names(parts: Sequence[Part]) -> list[Part]:
    """Name each part by what sets its path apart: "va" for data/processed.va.data."""
    full = list(dict.fromkeys(part.name for part in parts))
    for keep_suffix in (False, True):
        pieces = [_pieces(name, keep_suffix) for name in full]
        room = min(map(len, pieces), default=1) - 1
        start = min(_shared_start(pieces), room)
        end = min(_shared_start([piece[::-1] for piece in pieces]), room - start)
        short = ["".join(piece[start : len(piece) - end]).strip("./") for piece in pieces]
        if len(set(short)) == len(full):
            names = dict(zip(full, short, strict=True))
            return [replace(part, name=names[part.name]) for part in parts]
    return list(parts)


def _shared_start(lists: Sequence[list[str]]) -> int:
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))))


def _pieces(name: str, keep_suffix: bool) -> list[str]:
    path = PurePath(name.removesuffix(".gz"))
    suffix = path.suffix if path.suffix.lower() in _SUFFIXES else ""
    *start, last = re.findall(r"[./]*[^./]+", "/" + path.as_posix().removesuffix(suffix)) or [""]
    return [*start, last + suffix * keep_suffix]


def _expand(entry: str | PathLike[str], notes: list[str]) -> list[Path]:
    path = Path(entry).expanduser()
    if not path.exists():
        # Experiment files and Windows shells leave patterns as they are.
        if matches := glob.glob(str(path)):  # noqa: PTH207 (Path.glob takes no absolute pattern)
            return [Path(match) for match in matches]
        raise InvalidInput(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [path]
    # torchvision keeps IDX files in MNIST/raw, and some archives unpack each into a folder.
    for pattern in ("*", "*/*", "*/raw/*"):
        if images := [file for file in path.glob(pattern) if is_idx(file)]:
            return images
        files = [f for f in path.glob(pattern) if f.is_file() and not _NO_DATA.fullmatch(f.name)]
        data = [f for f in files if Path(f.name.lower().removesuffix(".gz")).suffix in _SUFFIXES]
        if data:
            if others := sorted(set(files) - set(data)):
                notes.append(f"Not read as data: {listed(others)}.")
            return data
    raise InvalidInput(f"{path} holds no IDX files, tables, NPZ or HDF5 files.")


def _read(path: Path, label: str | None, options: TableOptions) -> list[Part]:
    if path.suffix.lower() == ".npz":
        return read_npz(path, label, options)
    if path.suffix.lower() in _HDF5:
        return read_hdf5(path, label, options)
    return [Part(str(path), read_table(path, options, [label] if label else []))]
