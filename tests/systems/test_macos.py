"""On stand-ins for the calls in which macOS differs."""

import errno
import fcntl
import os
import sqlite3
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from cryptography import x509

from fedcore import executors
from fedcore.executors import payload
from fedcore.privacy.ledger import Ledger
from fedcore.stores import disk
from fedcore_adapters.http import Credentials
from fedcore_adapters.http.site.audit import AuditLog
from tests import small

F_FULLFSYNC = 51


@pytest.fixture
def drive(monkeypatch):
    """Notes the files that reach the disk, and those that only reach its cache."""
    drive, control = SimpleNamespace(flushed=set(), cached=set(), error=None), fcntl.fcntl

    def full_sync(descriptor, command, *arguments):
        if command != F_FULLFSYNC:
            return control(descriptor, command, *arguments)
        if drive.error:
            raise OSError(drive.error, os.strerror(drive.error))
        return drive.flushed.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(disk, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda file: drive.cached.add(os.fstat(file).st_ino))
    return drive


def test_all_that_must_survive_a_power_cut_is_flushed_from_the_drive(drive, tmp_path):
    small.federation(rounds=1, run_dir=tmp_path / "run").run()
    keys = Credentials(tmp_path / "keys").issue(sites=["north"])
    audit = AuditLog(tmp_path / "site")
    audit.append("upload", 1, "", {})
    kept = [*tmp_path.glob("run/*/*.fct"), tmp_path / "run/state", *keys]
    assert {path.stat().st_ino for path in kept} <= drive.flushed
    drive.flushed.clear()
    audit.append("upload", 1, "", {})
    assert drive.flushed and not drive.cached


def test_a_share_without_the_full_sync_gets_fsync_but_a_failing_disk_is_an_error(drive, tmp_path):
    drive.error = errno.ENOTSUP
    disk.replace(tmp_path / "file", b"kept")
    assert (tmp_path / "file").stat().st_ino in drive.cached
    drive.error = errno.EIO
    with pytest.raises(OSError, match="Input/output"):
        disk.replace(tmp_path / "file", b"lost")


def test_sqlite_commits_with_the_full_sync(monkeypatch, tmp_path):
    settings, connect = {}, sqlite3.connect

    class Noting(sqlite3.Connection):
        def execute(self, statement, *arguments):
            if statement == "BEGIN IMMEDIATE":
                path = super().execute("PRAGMA database_list").fetchone()[2]
                settings[path] = super().execute("PRAGMA fullfsync").fetchone()[0]
            return super().execute(statement, *arguments)

    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, factory=Noting, **k))
    small.federation(rounds=1, run_dir=tmp_path / "run").run()
    with Ledger(tmp_path / "site").changing():
        pass
    assert list(settings.values()) == [1, 1]


def test_a_payload_is_written_in_pieces_that_macos_accepts(monkeypatch):
    """Here the limit is 100 bytes, and not 2 GiB."""
    write = os.pwrite

    def limited(file, data, offset):
        if len(data) > 100:
            raise OSError(errno.EINVAL, "Invalid argument")
        return write(file, data, offset)

    assert payload._LARGEST_WRITE < 2**31
    monkeypatch.setattr(payload, "_LARGEST_WRITE", 100)
    monkeypatch.setattr(os, "pwrite", limited)
    result = small.federation(rounds=1, executor=executors.Processes(1)).run()
    assert result.weights_sha256 == small.federation(rounds=1).run().weights_sha256


@pytest.mark.parametrize(("days", "lasting"), [(1, 1), (824, 824), (825, 824), (1000, 1000)])
def test_certificates_keep_to_apples_limit_unless_more_is_asked_for(tmp_path, days, lasting):
    (keys := Credentials(tmp_path)).issue(days=days)
    certificate = x509.load_pem_x509_certificate(keys.certificate.read_bytes())
    first, last = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    assert (last - first < timedelta(days=825)) == (days <= 825)
    assert abs(last - datetime.now(UTC) - timedelta(days=lasting)) < timedelta(hours=1)
