"""Images in a folder for each class, perhaps below folders for sites and for train and test."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from fedcore.data.sources.images import ImageForm, read_images
from fedcore.data.sources.part import Part
from fedcore.data.sources.splits import assign_roles, common_folder, role_of
from fedcore.data.tables.cells import fold
from fedcore.data.tables.options import TableOptions
from fedcore.data.tables.table import Table
from fedcore.data.wording import legible, listed
from fedcore.errors import InvalidInput

_Place: TypeAlias = tuple[tuple[str, ...], bool]
"""A folder's names from the top down, without train or test, and whether it is for tests."""


def read_image_folders(paths: Sequence[Path], form: ImageForm, notes: list[str]) -> list[Part]:
    by_folder = defaultdict(list)
    for path in paths:
        folder = path.absolute().parent
        by_folder[folder.parent if folder.name.lower() == "images" else folder].append(path)
    root = common_folder(list(by_folder))
    places = _places(by_folder, root, notes)

    # SITE/CLASS repeats its inner names, and CLASS/PATIENT does not.
    nested = {names for names, _ in places.values()}
    by_site = len({names[-1] for names in nested}) < len(nested)
    spelled = _spellings(places.values(), -1 if by_site else 0)
    if not by_site and max(map(len, nested)) > 1:
        notes.append(
            "The top folders are the classes, and the folders in them are the column 'folder'. "
            'If each holds one patient\'s images, set group="folder".'
        )
    files = [(path, *places[folder]) for folder in places for path in by_folder[folder]]
    x = read_images([path for path, _, _ in files], form, notes)
    rows = defaultdict(list)
    for row, (_, names, is_test) in enumerate(files):
        rows["/".join(names[:-1]) if by_site else "", is_test].append(row)

    classes = tuple(sorted(set(spelled.values()), key=lambda name: (_number(name), name)))
    parts = []
    for (site, is_test), own in rows.items():
        columns = {
            "label": [spelled[files[row][1]] for row in own],
            "folder": ["/".join(files[row][1]) for row in own],
        }
        table = Table.of_names(str(root / site), columns, TableOptions())
        parts.append(
            Part(
                site or legible(root.name),
                table,
                x if len(own) == len(x) else x[np.array(own)],
                is_test,
                label="label",
                classes=classes,
                named=True,
                from_images=True,
            )
        )
    return parts


def _places(folders: Collection[Path], root: Path, notes: list[str]) -> dict[Path, _Place]:
    # Only a folder above the images has a role, since "train" is also a class of vehicle.
    roles = assign_roles(list(dict.fromkeys(folder.parent for folder in folders)), root, notes)
    inside = {f for f in folders if any(map(role_of, f.relative_to(root).parent.parts))}
    named = {folder for folder in folders if role_of(folder.name)}
    loose = sorted(named - inside) if inside or len(named) == len(folders) else []
    if loose:
        notes.append(f"Left out, as their images are in no class's folder: {listed(loose)}.")
    places = {}
    for folder in folders:
        if folder not in loose and (placed := roles.get(folder.parent)):
            kept = [name for name in placed.plain.relative_to(root).parts if not role_of(name)]
            places[folder] = (tuple(map(legible, [*kept, folder.name])), placed.role == "test")
    if not places:
        raise InvalidInput(
            f"The images of {root} are in no class's folder. Lay them out as CLASS/IMAGE, or as "
            "train/CLASS/IMAGE beside test/CLASS/IMAGE."
        )
    return places


def _spellings(places: Collection[_Place], at: int) -> dict[tuple[str, ...], str]:
    """Each place's class. Cat at one site is cat at another, but a folder may hold both A and a."""
    siblings = {(names[at], (names[:at], is_test)) for names, is_test in places}
    if len({(fold(name), above) for name, above in siblings}) < len(siblings):
        return {names: names[at] for names, _ in places}
    first = {fold(name): name for name, _ in sorted(siblings, reverse=True)}
    return {names: first[fold(names[at])] for names, _ in places}


def _number(name: str) -> float:
    return int(name) if name.isdecimal() else np.inf
