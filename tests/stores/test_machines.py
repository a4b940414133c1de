"""One writer among machines, on a stand-in for a file system whose locks stay on each of them."""

import errno
import fcntl
import json
import os
import socket
import time

import pytest

from fedcore import errors, events, open_run
from fedcore.stores import folder, lease
from tests import small


@pytest.fixture(autouse=True)
def local_locks(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)
    monkeypatch.setattr(lease, "_PATIENCE", 2.0)


def leave_lease(place, host, age=0):
    holder = {"format": 1, "host": host, "process": 7, "token": "other"}
    (path := place / lease.LEASE).write_text(json.dumps(holder))
    os.utime(path, (time.time() - age,) * 2)


def test_a_writer_on_another_machine_is_seen_and_left_alone(monkeypatch, tmp_path):
    small.federation(rounds=1, run_dir=tmp_path).run()
    monkeypatch.setattr(socket, "gethostname", lambda: "node01")
    with folder.locked(tmp_path) as held:
        monkeypatch.setattr(socket, "gethostname", lambda: "node02")
        with pytest.raises(errors.RunLocked, match=f"process {os.getpid()} on node01"):
            small.federation(run_dir=tmp_path).run()
        assert open_run(tmp_path).has_writer()
        held.check()
    assert not open_run(tmp_path).has_writer()
    assert small.federation(run_dir=tmp_path).run().rounds == 3


@pytest.mark.parametrize(
    ("host", "age", "waits"),
    [("node01", 0, True), ("node01", 3600, False), (socket.gethostname(), 0, False)],
)
def test_a_dead_writer_is_waited_for_only_if_it_might_live(monkeypatch, tmp_path, host, age, waits):
    leave_lease(tmp_path, host, age)
    pauses = []
    monkeypatch.setattr(lease, "_PATIENCE", 0.2)
    monkeypatch.setattr(time, "sleep", pauses.append)
    with folder.locked(tmp_path) as held:
        held.check()
    assert (bool(pauses), (tmp_path / lease.LEASE).exists()) == (waits, False)


def test_a_writer_that_was_taken_for_dead_commits_nothing_more(tmp_path):
    def suspended(model, context):
        if context.round == 2:
            leave_lease(tmp_path, "node02")

    with pytest.raises(errors.RunLocked, match="on node02 has taken over"):
        small.federation(small.doing(suspended), run_dir=tmp_path, overlap=False).run()
    with open_run(tmp_path) as store:
        assert (store.last(events.RoundCompleted).round, store.count(events.RunFinished)) == (1, 0)
        assert store.has_writer()


def test_a_file_system_without_locks_has_one_writer_too(monkeypatch, tmp_path):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with folder.locked(tmp_path):
        assert folder.has_writer(tmp_path)
        with pytest.raises(errors.RunLocked):
            small.federation(run_dir=tmp_path).run()
    assert small.federation(run_dir=tmp_path).run().rounds == 3
