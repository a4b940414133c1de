"""Rebuilding a run folder from a head. The log comes last, so a cut download is begun again."""

from functools import partial
from pathlib import Path
from typing import BinaryIO

import zstandard
from msgspec import msgpack

from fedcore.errors import RunDamaged
from fedcore.events import RoundCompleted
from fedcore.stores import Store, disk, folder
from fedcore.stores.committer import FILE_NAME, metric_rows
from fedcore.stores.database import Database
from fedcore_adapters.storage.buckets import BlobStore
from fedcore_adapters.storage.manifest import BLOBS, File, Head, digest_of


def download(bucket: BlobStore, head: Head, place: Path) -> None:
    folder.claim(place, head.run)
    for leftover in place.glob(f"{folder.LOG}*"):
        leftover.unlink()
    partial_log = place / f"{folder.LOG}.partial"
    log = Database(partial_log, writable=True)
    try:
        _fill(bucket, head, place, log)
    finally:
        log.close()
    partial_log.replace(place / folder.LOG)
    disk.sync_folder(place)


def _fill(bucket: BlobStore, head: Head, place: Path, log: Database) -> None:
    fetch = partial(_fetch, bucket)
    with log.transaction() as tables:
        for segment in head.segments:
            data = zstandard.decompress(fetch(segment.blob))
            rows = msgpack.decode(data, type=list[tuple[int, int, str, bytes]])
            tables.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", rows)
        tables.executemany("INSERT INTO voided VALUES (?)", [(seq,) for seq in head.voided])
        for event in Store(log, None).events(RoundCompleted):
            for statement, arguments in metric_rows(event):
                tables.execute(statement, arguments)
        for row in head.client_states:
            tables.execute(
                "INSERT INTO client_states VALUES (?, ?, ?, ?, ?)", (*row, fetch(row[3]))
            )
        for name, blob in head.assets:
            tables.execute("INSERT INTO assets VALUES (?, ?, ?)", (name, blob, fetch(blob)))
        for file in head.files:
            entry = (_save(bucket, file, place), file.role, file.round, file.bytes, file.digest)
            tables.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?)", entry)


def _save(bucket: BlobStore, file: File, place: Path) -> str:
    """A damaged file is saved as it is: the engine checks its digest, falls back and says so."""
    if not FILE_NAME.fullmatch(file.path):
        raise RunDamaged(f"The remote copy lists {file.path!r}, which is no file of a run.")

    def fill(stream: BinaryIO) -> None:
        for blob in file.blobs:
            stream.write(bucket.get(BLOBS, _plain(blob)) or b"")

    path = f"{'checkpoints' if file.role == 'checkpoint' else 'state'}/{file.path}"
    disk.make_folder((place / path).parent)
    disk.write(place / path, fill)
    disk.sync_folder((place / path).parent)
    return path


def _fetch(bucket: BlobStore, blob: str) -> bytes:
    data = bucket.get(BLOBS, _plain(blob))
    if data is None or digest_of(data) != blob:
        raise RunDamaged(f"The remote copy's blob {blob} is missing or damaged. Use another copy.")
    return data


def _plain(blob: str) -> str:
    if not blob.isalnum():
        raise RunDamaged(f"The remote copy lists {blob!r}, which is no digest.")
    return blob
