"""Describing a run folder as a head, and sending the blobs that the remote copy lacks."""

from pathlib import Path

import zstandard
from msgspec import msgpack

from fedcore.stores import RunReader
from fedcore_adapters.storage.buckets import BlobStore
from fedcore_adapters.storage.manifest import BLOBS, CHUNK, File, Head, Segment, digest_of

_SEGMENT = 100_000
"""The most events in one blob."""


class FolderUpload:
    def __init__(self, bucket: BlobStore, folder: Path, log: RunReader, last: Head | None) -> None:
        self.offered: set[str] = set()
        """Every blob that may have reached the bucket, even if the upload then failed."""
        self._bucket = bucket
        self._folder = folder
        self._log = log
        self._last = last
        self._there = last.blobs() if last else set()
        self._batch: dict[str, bytes] = {}
        self._batched = 0

    def send(self, run: str) -> Head:
        log, seq = self._log, self._log.head()
        states, assets = log.client_states(), log.assets()
        for client, round, part, digest in states:
            if digest not in self._there:
                self._offer(log.client_state(client, round, part))
        for name, digest in assets:
            if digest not in self._there:
                self._offer(log.asset(name))
        last = digest_of(log.events(seq - 1, seq)[0][-1])
        head = Head(
            run, seq, last, self._segments(seq), log.voided(), self._files(), states, assets
        )
        self._flush()
        return head

    def _segments(self, seq: int) -> list[Segment]:
        """Small segments are merged as they pile up, so a long run has few blobs to fetch."""
        segments = list(self._last.segments) if self._last else []
        after = segments[-1].through if segments else 0
        while segments and after - segments[-1].after <= seq - after < _SEGMENT // 2:
            after = segments.pop().after
        for start in range(after, seq, _SEGMENT):
            through = min(start + _SEGMENT, seq)
            rows = msgpack.encode(self._log.events(start, through))
            segments.append(Segment(start, through, self._offer(zstandard.compress(rows))))
        return segments

    def _files(self) -> list[File]:
        known = {file.digest: file.blobs for file in (self._last.files if self._last else ())}
        files = []
        for path, role, round, size, digest in self._log.files():
            if digest not in known:
                with (self._folder / path).open("rb") as file:
                    known[digest] = [
                        self._offer(part) for part in iter(lambda: file.read(CHUNK), b"")
                    ]
            files.append(File(Path(path).name, role, round, size, digest, known[digest]))
        return files

    def _offer(self, data: bytes) -> str:
        if (name := digest_of(data)) not in self._there:
            self._there.add(name)
            self.offered.add(name)
            self._batch[name] = data
            self._batched += len(data)
            if self._batched >= CHUNK:
                self._flush()
        return name

    def _flush(self) -> None:
        if self._batch:
            self._bucket.put(BLOBS, self._batch)
        self._batch, self._batched = {}, 0
