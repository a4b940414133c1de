"""Checking all of a run folder against its digests."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from msgspec import Struct

from fedcore.errors import RunDamaged
from fedcore.stores import disk, folder
from fedcore.stores.database import Database, checked
from fedcore.stores.paging import paged
from fedcore.stores.store import Store, checked_folder


class Verification(Struct, frozen=True):
    checked: int
    """How many files, client states and assets were checked, with the log as one more."""
    problems: list[str]


def verify(path: str | os.PathLike[str]) -> Verification:
    """Check a run folder's log, and every file, client state and asset against its digest.

    Returns:
        A struct with `checked`, the number of things checked, and `problems`, a list of messages
        that is empty if the folder is whole.
    """
    place, count, problems = checked_folder(path), 0, []
    with closing(Database(place / folder.LOG)) as log:
        try:
            for check in _checks(log, place):
                count += 1
                try:
                    check()
                except RunDamaged as error:
                    problems.append(str(error))
        except RunDamaged as error:
            problems.append(str(error))
    return Verification(count, list(dict.fromkeys(problems)))


def _checks(log: Database, place: Path) -> Iterator[Callable[[], object]]:
    rows = log.rows
    yield partial(_check_log, log)
    for name, size, digest in rows(
        "SELECT path, bytes, digest FROM files WHERE role != 'set aside'"
    ):
        yield partial(_check_file, log, place, name, disk.Written(size, digest))
    for table, key, what in (
        ("client_states", "client", "The state of client"),
        ("assets", "name", "The asset"),
    ):
        for (row,) in rows(f"SELECT rowid FROM {table}"):
            for name, digest, body in rows(
                f"SELECT {key}, digest, body FROM {table} WHERE rowid = ?", row
            ):
                yield partial(checked, f"{what} {name!r}", digest, body)


def _check_log(log: Database) -> None:
    if (report := log.value("PRAGMA integrity_check(1)")) != "ok":
        raise RunDamaged(f"The log is damaged: {report}")
    for _ in paged(Store(log, None)):  # Decoding an event checks it.
        pass


def _check_file(log: Database, place: Path, name: str, written: disk.Written) -> None:
    problem = disk.problem_with(place / name, written)
    # A run that is under way may have let the file go since it was listed.
    if problem and log.rows("SELECT 1 FROM files WHERE path = ?", name):
        raise RunDamaged(problem)
