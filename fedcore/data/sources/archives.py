"""Named arrays in NPZ and HDF5 files."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fedcore.data import limits
from fedcore.data.files import ZIP_DAMAGE
from fedcore.data.sources.idx import read_npy
from fedcore.data.sources.part import Part
from fedcore.data.tables.options import TableOptions
from fedcore.data.wording import listed
from fedcore.errors import InvalidInput, MissingExtra

_INPUTS = ("x", "images", "image", "pixels", "features", "inputs", "data", "arr_0")
_LABELS = ("y", "labels", "label", "targets", "target", "arr_1")
_SPLIT = re.compile(r"(?:^|[_/-])(train|test|val|valid|validation)(?:$|[_/-])")


def read_npz(path: Path, labels: Sequence[str], options: TableOptions) -> list[Part]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
            limits.check_bytes(f"The arrays of {path}", sum(each.file_size for each in members))
            arrays = {}
            for member in members:
                with archive.open(member) as file:
                    what = f"{member.filename} in {path}"
                    arrays[member.filename[:-4]] = read_npy(file, member.file_size, what)
    except ZIP_DAMAGE as error:
        raise InvalidInput(
            f"{path} is damaged, or no NPZ file ({error}). "
            "Save plain arrays: numpy.savez(path, x=inputs, y=labels)."
        ) from None
    return named_arrays(str(path), str(path), arrays, labels, options)


def read_hdf5(path: Path, labels: Sequence[str], options: TableOptions) -> list[Part]:
    """Arrays at the top of the file, or one group of arrays for each client, at any depth."""
    try:
        import h5py
    except ImportError:
        raise MissingExtra.of(f"Reading {path}", "tables") from None
    found: dict[str, Any] = {}

    def collect(place: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape:
            found[place] = item

    groups: dict[str, dict[str, NDArray[Any]]] = {}
    try:
        with h5py.File(path, "r") as file:
            file.visititems(collect)
            sizes = (_declared_bytes(f"{place} in {path}", item) for place, item in found.items())
            limits.check_bytes(f"The arrays of {path}", sum(sizes))
            for place, item in found.items():
                *folders, name = place.split("/")
                splits = [folder for folder in folders if _SPLIT.fullmatch(folder.lower())]
                client = "/".join(folder for folder in folders if folder not in splits)
                groups.setdefault(client, {})["/".join([*splits, name])] = item[()]
    except InvalidInput:
        raise
    except (OSError, RuntimeError, KeyError, TypeError, ValueError) as error:
        raise InvalidInput(f"{path} cannot be read as HDF5 ({error}).") from None
    if len(groups) > 1:
        groups.pop("", None)  # arrays beside the clients' groups describe the whole file
    if not groups:
        raise InvalidInput(f"{path} holds no arrays.")
    parts = []
    for client, arrays in groups.items():
        place = str(path / client)
        # TensorFlow Federated's labels are classes, however few of them a sample has.
        classes = () if client.startswith("examples/") and _has_class_numbers(arrays) else None
        if len(groups) == 1 or any(array.size for array in arrays.values()):
            own = named_arrays(place, place, arrays, labels, options)
            parts += [replace(part, classes=classes) for part in own]
    return parts


def _has_class_numbers(arrays: Mapping[str, NDArray[Any]]) -> bool:
    return "label" in arrays and arrays["label"].dtype.kind in "iu"


def _declared_bytes(what: str, item: Any) -> int:
    if item.external or item.is_virtual:
        raise InvalidInput(f"{what} has its values in other files. Copy them into this one.")
    size = limits.array_bytes(what, item.shape, item.dtype.itemsize)
    if size > limits.SMALL_BYTES and not item.id.get_storage_size():
        raise InvalidInput(f"{what} has the shape {item.shape} but no values. Write it again.")
    return size


def named_arrays(
    name: str, source: str, arrays: Mapping[str, Any], labels: Sequence[str], options: TableOptions
) -> list[Part]:
    """Parts from arrays named like x and y, or like x_train and test_labels."""
    splits: dict[str, dict[str, NDArray[Any]]] = {}
    for key, array in arrays.items():
        split = _SPLIT.search(key.lower())
        plain = _SPLIT.sub("", key.lower())
        splits.setdefault(split[1] if split else "train", {})[plain] = np.asarray(array)
    first = [_SPLIT.sub("", label.lower()) for label in labels[:1]] or _LABELS
    parts = []
    for split_name in [known for known in ("train", "test") if known in splits] or ["train"]:
        found = splits.get(split_name, {})
        y = next((key for key in first if key in found), None)
        wide = [key for key in found if found[key].ndim > 1 and key != y]
        x = next((key for key in _INPUTS if key in found), wide[0] if len(wide) == 1 else None)
        if x is None or y is None:
            raise InvalidInput(
                f"{source} holds {listed(map(repr, arrays))}. Name the inputs 'x' and the labels "
                "'y', or say with `label` which array holds the labels."
            )
        others = {k: v for k, v in found.items() if k != x and v.shape == found[x].shape[:1]}
        part = Part.of_arrays(name, source, found[x], {y: found[y]} | others, options)
        parts.append(replace(part, is_test=split_name == "test"))
    if set(splits) - {"train", "test"}:
        notes = (f"{source}: the validation arrays are not used.",)
        parts[0] = replace(parts[0], table=replace(parts[0].table, notes=notes))
    return parts
