"""A run's owner and a colleague who reads it, as two Unix users in a folder that both may write."""

import codecs
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from fedcore import errors, events, open_run
from fedcore.stores import folder, verify
from tests import small

OWNER, COLLEAGUE = 60001, 60002

pytestmark = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs root")


@contextmanager
def acting_as(user):
    os.setresuid(user, user, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


def run(place, rounds):
    with acting_as(OWNER):
        return small.federation(rounds=rounds, run_dir=place).run().rounds


@pytest.fixture
def place():
    """Root goes first, and so imports what other users may not be able to read."""
    codecs.lookup("ascii")
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        for rounds in (1, 2):
            small.federation(rounds=rounds, run_dir=Path(name, "run")).run().store.close()
        verify(Path(name, "run"))
        shutil.rmtree(place := Path(name, "run"))
        run(place, 1)
        with acting_as(OWNER), closing(sqlite3.connect(place / folder.LOG)) as log:
            log.execute("PRAGMA user_version")  # The last to close it removes the side files.
        place.chmod(0o777)
        yield place


def read_with_sqlite(place):
    uri = f"{(place / folder.LOG).as_uri()}?mode=ro"
    with acting_as(COLLEAGUE), closing(sqlite3.connect(uri, uri=True)) as log:
        log.execute("SELECT COUNT(*) FROM events").fetchall()
    assert (place / "log.sqlite-shm").stat().st_uid == COLLEAGUE


def test_a_reader_leaves_nothing_and_sees_later_rounds(place):
    with acting_as(COLLEAGUE):
        store = open_run(place)
        assert (store.last(events.RoundCompleted).round, store.has_writer()) == (1, False)
        assert verify(place).problems == []
    assert {path.stat().st_uid for path in place.iterdir()} == {OWNER}
    assert run(place, 3) == 3
    with acting_as(COLLEAGUE), store:
        assert list(store.series("loss")) == [1, 2, 3]


@pytest.mark.parametrize("mode", [0o777, 0o755])
def test_a_reader_sees_that_a_run_is_under_way(place, mode):
    place.chmod(mode)
    with folder.locked(place), acting_as(COLLEAGUE):
        assert open_run(place).has_writer()


def test_what_another_program_left_does_not_block_the_owner(place):
    read_with_sqlite(place)
    assert run(place, 2) == 2


def test_files_that_cannot_be_removed_are_named(place):
    os.chown(place, 0, 0)
    place.chmod(0o1777)
    read_with_sqlite(place)
    with pytest.raises(errors.InvalidInput, match="-wal belongs to another user"):
        run(place, 2)
