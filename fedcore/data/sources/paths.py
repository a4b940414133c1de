"""From what a user typed to the files it means, and from those to parts."""

import glob
import re
from collections.abc import Sequence
from itertools import takewhile
from os import PathLike
from pathlib import Path, PurePath

from msgspec.structs import replace

from fedcore.data.files import read_bytes
from fedcore.data.sources.archives import read_hdf5, read_npz
from fedcore.data.sources.idx import is_idx, read_idx
from fedcore.data.sources.image_folders import read_image_folders
from fedcore.data.sources.images import ImageForm, find_images, is_image
from fedcore.data.sources.leaf import is_leaf, read_leaf
from fedcore.data.sources.part import Part
from fedcore.data.sources.splits import assign_roles, common_folder, role_of
from fedcore.data.tables.formats import is_json, parse_table
from fedcore.data.tables.options import TableOptions
from fedcore.data.wording import legible, listed
from fedcore.errors import InvalidInput

_HDF5 = {".h5", ".hdf5", ".hdf"}
_ARRAYS = _HDF5 | {".npz"}
_SUFFIXES = _ARRAYS | {".csv", ".tsv", ".tab", ".data", ".dat", ".txt", ".jsonl"}
_SUFFIXES |= {".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods"}
# Hidden files, the lock files of an open workbook, and what comes with a download.
_NO_DATA = re.compile(
    r"[.~].*|(readme|licen[cs]e|(sample|gender)_?submission)\b.*|.*\.(names|md)", re.IGNORECASE
)


def read_paths(
    given: Sequence[str | PathLike[str]],
    labels: Sequence[str] | None,
    options: TableOptions,
    form: ImageForm,
    notes: list[str],
) -> list[Part]:
    labelled = labels is None or bool(labels)
    paths = sorted(path for entry in given for path in _expand(entry, labelled, notes))
    if chosen := [path for path in paths if is_idx(path)]:
        parts = read_idx(chosen)
    else:
        chosen = [path for path in paths if not _NO_DATA.fullmatch(path.name)] or paths[:1]
        # An image may be linked into several classes.
        places = {path.absolute() if is_image(path) else path.resolve() for path in chosen}
        if len(places) < len(chosen):
            raise InvalidInput(f"A file is listed twice in {listed(chosen)}. List each file once.")
        if all(map(is_image, chosen)):
            parts = read_image_folders(chosen, form, notes)
        else:
            parts = _read_files(chosen, labels or (), options, notes)
    if skipped := sorted(set(paths) - set(chosen)):
        notes.append(f"Not read as data: {listed(skipped)}.")
    return parts


def _read_files(
    paths: Sequence[Path], labels: Sequence[str], options: TableOptions, notes: list[str]
) -> list[Part]:
    stems = {path: path.absolute().with_name(_stem(path)) for path in paths}
    roles = assign_roles(list(stems.values()), common_folder(list(stems.values())), notes)
    parts = []
    for path, stem in stems.items():
        if (placed := roles.get(stem)) is None:
            continue
        for part in _read(path, labels, options, notes):
            if placed.role is not None:
                name = str(placed.plain) + part.name.removeprefix(str(path))
                is_test = part.is_test or placed.role == "test"
                part = replace(part, name=part.name if part.named else name, is_test=is_test)
            parts.append(part)
    return parts


def _stem(path: Path) -> str:
    name = PurePath(path.name.removesuffix(".gz") or path.name)
    return name.stem if name.suffix.lower() in (*_SUFFIXES, ".json") else name.name


def short_names(parts: Sequence[Part]) -> list[Part]:
    """Name each part by what sets its path apart: "va" for data/processed.va.data."""
    training = [part for part in parts if not part.is_test] or parts
    full = list(dict.fromkeys(part.name for part in training if not part.named))
    names: dict[str, str] = {}
    for keep_suffix in (False, True):
        pieces = [_pieces(name, keep_suffix) for name in full]
        room = min(map(len, pieces), default=1) - 1
        start = min(_shared_start(pieces), room)
        end = min(_shared_start([piece[::-1] for piece in pieces]), room - start)
        short = ["".join(piece[start : len(piece) - end]).strip("./") for piece in pieces]
        if len(set(short)) == len(full):
            names = dict(zip(full, short, strict=True))
            break
    return [replace(part, name=legible(names.get(part.name, part.name))) for part in parts]


def _shared_start(lists: Sequence[list[str]]) -> int:
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))))


def _pieces(name: str, keep_suffix: bool) -> list[str]:
    path = PurePath(name.removesuffix(".gz"))
    suffix = path.suffix if path.suffix.lower() in _SUFFIXES else ""
    *start, last = re.findall(r"[./]*[^./]+", "/" + path.as_posix().removesuffix(suffix)) or [""]
    return [*start, last + suffix * keep_suffix]


def _expand(entry: str | PathLike[str], labelled: bool, notes: list[str]) -> list[Path]:
    path = Path(entry).expanduser()
    if not path.exists():
        # Experiment files and Windows shells leave patterns as they are.
        if matches := sorted(glob.glob(str(path))):  # noqa: PTH207 (Path.glob is never absolute)
            return [file for match in matches for file in _expand(match, labelled, notes)]
        raise InvalidInput(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [path]
    files, others = _data_files(path)
    # A table needs a label. With none given, a list of classes or credits is not the data.
    if not files or not (labelled or any(f.suffix.lower() in _ARRAYS or is_idx(f) for f in files)):
        images = find_images(path)
        inner = [image for image in images if image.parent != path]
        if len({image.parent for image in inner}) > bool(files):
            files, others = inner, [*files, *(image for image in images if image.parent == path)]
        files = files or images
    if not files:
        raise InvalidInput(f"{path} holds no IDX files, tables, images, NPZ or HDF5 files.")
    if others:
        notes.append(f"Not read as data: {listed(sorted(others))}.")
    return files


def _data_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The data files nearest to the top, and the other files beside them."""
    for place in (folder, folder / "data"):  # LEAF keeps intermediate files beside the splits.
        splits = [each for each in sorted(place.glob("*/")) if role_of(each.name)]
        paired = len({role_of(each.name) for each in splits}) > 1
        if paired and (files := [file for each in splits for file in _data_files(each)[0]]):
            beside = set(place.iterdir()) - set(splits)
            return files, [each for each in beside if not _NO_DATA.fullmatch(each.name)]
    # JSON beside other data, or above it, describes it.
    for suffixes in (_SUFFIXES, {".json"}):
        # torchvision keeps IDX files in MNIST/raw, and some archives unpack each into a folder.
        for pattern in ("*", "*/*", "*/raw/*", "*/*/*"):
            found = [f for f in folder.glob(pattern) if not _NO_DATA.fullmatch(f.name)]
            if images := list(filter(is_idx, found)):
                return images, []
            data = [f for f in found if _suffix(f) in suffixes and f.is_file()]
            if data:
                return data, [f for f in set(found) - set(data) if f.is_file()]
    return [], []


def _suffix(path: Path) -> str:
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def _read(path: Path, labels: Sequence[str], options: TableOptions, notes: list[str]) -> list[Part]:
    names = [label for label in labels if not label.isdecimal()]
    if path.suffix.lower() == ".npz":
        return read_npz(path, names, options)
    if path.suffix.lower() in _HDF5:
        return read_hdf5(path, names, options)
    data = read_bytes(path)
    if is_json(path) and is_leaf(data):
        return read_leaf(data, str(path), options, notes)
    return [Part(str(path), parse_table(data, path, options, names))]
