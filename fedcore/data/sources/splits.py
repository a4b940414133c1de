"""Training and test files that lie side by side: train/ and test/, or a_train.h5 and a_test.h5."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec

from fedcore.data.sources.part import Part
from fedcore.data.tables.cells import name_key
from fedcore.data.wording import listed

Role: TypeAlias = Literal["train", "test", "validation"]

_WORD = re.compile(
    r"(?:^|[_. -])(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)|val(?:id(?:ation)?)?)"
    r"(?:[_ -]?(?:set|data))?(?=$|[_. -])",
    re.IGNORECASE,
)


class Placed(msgspec.Struct, frozen=True):
    path: Path
    role: Role | None
    plain: Path
    """The path without the word for its role. A site's training and test files share it."""
    alone: bool = False
    """Whether that word was the whole name of a file or a folder."""

    @classmethod
    def of(cls, path: Path, root: Path) -> "Placed":
        """Below `root`, a name that is such a word alone decides, or else the last such word."""
        names = path.relative_to(root).parts
        if role := next(filter(None, map(role_of, reversed(names))), None):
            # It may be repeated at the end, as in train/north_train.
            kept = (_without(name, role, at_end=True) for name in names)
            return cls(path, role, root.joinpath(*kept), alone=True)
        if not (words := [word for name in names for word in _WORD.finditer(name)]):
            return cls(path, None, path)
        role = _role(words[-1])
        return cls(path, role, root.joinpath(*(_without(name, role) for name in names)))


def role_of(name: str) -> Role | None:
    """That of a file or a folder which is named for nothing else."""
    return _role(word) if (word := _WORD.fullmatch(name)) else None


def _role(word: re.Match[str]) -> Role:
    return "train" if word["train"] else "test" if word["test"] else "validation"


def _without(name: str, role: Role, *, at_end: bool = False) -> str:
    for word in reversed(list(_WORD.finditer(name))):
        if _role(word) == role and (word.end() == len(name) or not at_end):
            return (name[: word.start()] + name[word.end() :]).lstrip("_. -")
    return name


def common_folder(paths: Sequence[Path]) -> Path:
    return Path(os.path.commonpath([path.parent for path in paths]))


def assign_roles(paths: Sequence[Path], root: Path, notes: list[str]) -> dict[Path, Placed]:
    """Give each path that is to be read its role. Validation data tests where nothing else does.

    A test file belongs to the client whose path is the same without that word. The word counts only
    if it is a whole name, if such a client exists, or if some other path says "train". So north.csv
    and test_lab.csv are two clients.
    """
    placed = [Placed.of(path, root) for path in paths]
    training = {each.plain for each in placed if each.role in (None, "train")}
    paired = any(each.role == "train" for each in placed)
    held = {
        each.path: each.role
        for each in placed
        if each.role in ("test", "validation") and (paired or each.alone or each.plain in training)
    }
    if not held or not training:
        if doubtful := [each.path.name for each in placed if each.role == "test" and training]:
            notes.append(f"Read as training data: {listed(doubtful)}. Name a test set with `test`.")
        return {path: Placed(path, None, path) for path in paths}
    tested = "test" if "test" in held.values() else "validation"
    if unused := [path.relative_to(root) for path, role in held.items() if role != tested]:
        notes.append(f"The validation data is not used: {listed(unused)}.")
    shown = [path.relative_to(root) for path, role in held.items() if role == tested]
    notes.append(f"Taken as the test set, by the name: {listed(shown)}.")
    return {
        each.path: Placed(each.path, "test" if each.path in held else "train", each.plain)
        for each in placed
        if held.get(each.path, tested) == tested
    }


def without_unlabelled_tests(
    parts: Sequence[Part], labels: Sequence[str], notes: list[str]
) -> list[Part]:
    """A competition's test.csv has no label, or an empty one."""
    keys = [name_key(label) for label in labels if not label.isdecimal()]

    def lacks_labels(part: Part) -> bool:
        columns = part.table.columns
        is_table = part.is_test and part.x is None and part.table.named
        return is_table and any(key not in columns or columns[key].empty for key in keys)

    if sources := [part.table.origin.source for part in parts if lacks_labels(part)]:
        notes.append(f"Not used after all, for lack of the label: {listed(sources)}.")
    return [part for part in parts if not lacks_labels(part)]
