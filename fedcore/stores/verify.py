"""Checking all of a run folder against its digests."""

import os
from collections.abc import Callable, Iterator
from functools import partial

from msgspec import Struct

from fedcore.errors import RunDamaged
from fedcore.stores import disk
from fedcore.stores.store import Store, checked, open_run


class Verification(Struct, frozen=True):
    checked: int
    """How many files, client states and assets were checked, with the log as one more."""
    problems: list[str]


def verify(path: str | os.PathLike[str]) -> Verification:
    count, problems = 0, []
    with open_run(path) as store:
        try:
            for check in _checks(store):
                count += 1
                try:
                    check()
                except RunDamaged as error:
                    problems.append(str(error))
        except RunDamaged as error:
            problems.append(str(error))
    return Verification(count, list(dict.fromkeys(problems)))


def _checks(store: Store) -> Iterator[Callable[[], object]]:
    rows = store._database.rows
    yield partial(_check_log, store)
    for name, size, digest in rows(
        "SELECT path, bytes, digest FROM files WHERE role != 'set aside'"
    ):
        yield partial(_check_file, store, name, disk.Written(size, digest))
    for table, key, what in (
        ("client_states", "client", "The state of client"),
        ("assets", "name", "The asset"),
    ):
        for (row,) in rows(f"SELECT rowid FROM {table}"):
            for name, digest, body in rows(
                f"SELECT {key}, digest, body FROM {table} WHERE rowid = ?", row
            ):
                yield partial(checked, f"{what} {name!r}", digest, body)


def _check_log(store: Store) -> None:
    if (report := store._database.value("PRAGMA integrity_check(1)")) != "ok":
        raise RunDamaged(f"The log is damaged: {report}")
    page = store.events(limit=10_000)
    while page:
        page = store.events(after=page[-1].seq, limit=10_000)


def _check_file(store: Store, name: str, written: disk.Written) -> None:
    assert store.path is not None
    problem = disk.problem_with(store.path / name, written)
    # A run that is under way may have let the file go since it was listed.
    if problem and store._database.rows("SELECT 1 FROM files WHERE path = ?", name):
        raise RunDamaged(problem)
