"""Crash a short run at every write boundary, and resume each wreck.

A boundary is the instant before or after a file is written, synced, renamed, linked or removed, or
a transaction commits. At each, the folder is copied twice: as SIGKILL would leave it, and as a
power cut might, with whatever was not synced torn or gone.
"""

import errno
import itertools
import os
import random
import sqlite3
import stat
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from fedcore import errors, events, open_run
from fedcore.stores import database, verify
from tests.engine.test_resume import stateful, story

ROUNDS = 3


@contextmanager
def boundaries(visit, synced=lambda descriptor: None):
    """Call `visit` at each boundary, with no other write under way."""
    turn = threading.RLock()
    transaction = database.Database.transaction

    def around(function, after=lambda *arguments: None):
        def wrapped(*arguments, **options):
            if threading.current_thread().name != "fedcore-run":
                return function(*arguments, **options)
            with turn:
                visit("file")
                function(*arguments, **options)
                return after(*arguments)

        return wrapped

    @contextmanager
    def watched(self):
        with turn, transaction(self) as connection:
            yield connection
            visit("log")
        with turn:
            visit("committed")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", around(os.fsync, synced))
        for name in ("replace", "link", "unlink"):
            patch.setattr(os, name, around(getattr(os, name)))
        patch.setattr(database.Database, "transaction", watched)
        yield


class Wrecks:
    def __init__(self, folder, yard):
        self.folder, self.yard, self.made = folder, yard, []
        self.contents, self.entries = set(), set()
        self.random = random.Random(0)
        self.announced = 0

    def synced(self, descriptor):
        info = os.fstat(descriptor)
        if stat.S_ISDIR(info.st_mode):
            self.entries |= {(info.st_ino, entry.name) for entry in os.scandir(descriptor)}
        else:
            self.contents.add((info.st_ino, info.st_mtime_ns))

    def hear(self, event):
        if isinstance(event, events.RoundCompleted):
            self.announced = event.round

    def visit(self, where):
        if not self.folder.exists():
            return
        for power_cut in (False, True):
            wreck = self.yard / str(len(self.made))
            self.made.append((wreck, self.announced))
            # Another process copies the log: closing it in this one would drop SQLite's locks.
            subprocess.run(["cp", "-r", self.folder, wreck], check=True)
            if power_cut:
                self.lose_unsynced(wreck)

    def lose(self, path):
        path.rename(self.yard / f"lost-{self.random.random()}")  # Removing it would be a boundary.

    def lose_unsynced(self, wreck):
        if (wreck / "log.sqlite-shm").exists():
            self.lose(wreck / "log.sqlite-shm")
        for path in sorted(self.folder.rglob("*"), reverse=True):
            copy, info = wreck / path.relative_to(self.folder), path.stat()
            if path.name.startswith("log.sqlite"):  # SQLite syncs these itself.
                continue
            if (
                path.parent.stat().st_ino,
                path.name,
            ) not in self.entries and self.random.random() < 0.7:
                self.lose(copy)
            elif path.is_file() and (info.st_ino, info.st_mtime_ns) not in self.contents:
                copy.write_bytes(copy.read_bytes()[: self.random.randrange(info.st_size + 1)])


def files_of(folder):
    return sorted(path.name.split("-")[1] for path in Path(folder).glob("*/round-*"))


def test_a_crash_at_any_boundary_resumes_to_the_same_bytes(tmp_path):
    wrecks = Wrecks(tmp_path / "run", tmp_path)
    with boundaries(wrecks.visit, wrecks.synced):
        whole = stateful(rounds=ROUNDS, run_dir=wrecks.folder, subscribers=[wrecks.hear]).run()
    expected, starts = story(whole.store), set()
    assert len(wrecks.made) > 80

    for wreck, announced in wrecks.made:
        resumed = stateful(rounds=ROUNDS, run_dir=wreck).run()
        start = resumed.store.last(events.RunStarted).round
        starts.add(start)
        assert start >= announced, wreck
        assert resumed.weights_sha256 == whole.weights_sha256, wreck
        assert story(resumed.store) == expected, wreck
        assert not resumed.store.events(events.StateDamaged), wreck
        assert verify(wreck).problems == []
        assert files_of(wreck) == files_of(wrecks.folder), wreck
    assert starts == set(range(ROUNDS + 1))


def test_a_disk_that_fills_at_any_boundary_fails_clearly_and_resumes(tmp_path):
    whole = stateful(rounds=2).run()
    for room in itertools.count():
        left, folder = itertools.count(room, -1), tmp_path / str(room)

        def visit(where, left=left):
            if where != "committed" and next(left) <= 0:
                if where == "log":
                    raise sqlite3.OperationalError("database or disk is full")
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with boundaries(visit):
                stateful(rounds=2, run_dir=folder).run()
            break
        except errors.RunFailed as error:
            message = str(error)
        assert "make room on the disk" in message
        assert stateful(rounds=2, run_dir=folder).run().weights_sha256 == whole.weights_sha256
        assert story(open_run(folder)) == story(whole.store)
    assert room > 15
