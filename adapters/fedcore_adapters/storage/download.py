"""Rebuilding a run folder from a head."""

from functools import partial
from pathlib import Path

import zstandard
from msgspec import msgpack, structs

from fedcore.errors import RunDamaged
from fedcore.stores import rebuild_run
from fedcore_adapters.storage.buckets import BlobStore
from fedcore_adapters.storage.manifest import BLOBS, File, Head, Segment, digest_of


def download(bucket: BlobStore, head: Head, place: Path) -> None:
    fetch = partial(_fetch, bucket)

    def events(segment: Segment) -> list[tuple[int, int, str, bytes]]:
        data = zstandard.decompress(fetch(segment.blob))
        return msgpack.decode(data, type=list[tuple[int, int, str, bytes]])

    def file(listed: File) -> tuple[object, ...]:
        pieces = (bucket.get(BLOBS, _plain(blob)) or b"" for blob in listed.blobs)
        return *structs.astuple(listed)[:-1], pieces

    rebuild_run(
        place,
        head.run,
        (row for segment in head.segments for row in events(segment)),
        head.voided,
        ((*row, fetch(row[3])) for row in head.client_states),
        ((name, blob, fetch(blob)) for name, blob in head.assets),
        map(file, head.files),
    )


def _fetch(bucket: BlobStore, blob: str) -> bytes:
    data = bucket.get(BLOBS, _plain(blob))
    if data is None or digest_of(data) != blob:
        raise RunDamaged(f"The remote copy's blob {blob} is missing or damaged. Use another copy.")
    return data


def _plain(blob: str) -> str:
    if not blob.isalnum():
        raise RunDamaged(f"The remote copy lists {blob!r}, which is no digest.")
    return blob
