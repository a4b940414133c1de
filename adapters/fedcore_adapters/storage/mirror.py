"""Keeping the remote copy up to date through outages, and never overwriting another run's."""

import re
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from fedcore.errors import FedcoreError, InvalidInput, RunDamaged, RunFailed, RunMismatch
from fedcore.settings import number
from fedcore.stores import RunReader, run_id
from fedcore_adapters.storage import manifest
from fedcore_adapters.storage.buckets import bucket_at, without_secrets
from fedcore_adapters.storage.download import download
from fedcore_adapters.storage.manifest import BLOBS, HEADS, Head, digest_of
from fedcore_adapters.storage.upload import FolderUpload


class RemoteStorage:
    """Keeps a copy of a run folder at a URL. Pass it, or just the URL, as `storage=`.

    The run writes to its folder first, and the copy is brought up to date after each round. Its
    index lists every client that has state, so that grows with their number.

    - A copy that fails is logged as `SubscriberFailed`, and training goes on. The next try waits
      nine times as long as the failed one took, and sends all that was missed.
    - A privacy charge and the end of a finished run cannot be put off. They are tried for
      `patience` seconds, and then the run fails with its folder intact.
    - A run does not start while the storage cannot be read, since the copy may be ahead.
    - A copy of another run, or one that another machine has taken further, is refused and never
      overwritten.

    A bucket must exist, since fedcore creates none. Credentials need to read, write, list and
    delete under the URL's prefix, and nothing more. The copy is as durable as the server, so Redis
    needs `appendonly yes`.

    Args:
        url: A path or any fsspec URL, such as `s3://bucket/name`; or `redis://host:6379/name`, with
            an optional database number before the name, and likewise `rediss://` and `valkey://`.
            S3 and Redis need the `storage` extra, and other systems fsspec's package for them.
        patience: Seconds to keep trying when a copy cannot be put off.
        **options: For fsspec or the Redis client. By default, credentials and endpoints come from
            that client's usual environment.
    """

    def __init__(self, url: str, *, patience: float = 30, **options: Any) -> None:
        self._bucket = bucket_at(url, options)
        self._place = without_secrets(url)
        self._patience = number("patience", patience, at_least=0)
        self._head: Head | None = None
        self._blobs: set[str] = set()
        """All that may be in the bucket, wanted or not."""
        self._next_try = 0.0

    def restore(self, place: Path) -> None:
        """Download the run into a folder that has none, or check that the folder continues the
        copy."""
        try:
            self._head = head = self._newest()
            self._blobs = set(
                filter(re.compile("[0-9a-f]{32}").fullmatch, self._bucket.names(BLOBS))
            )
            with closing(RunReader(place)) as log:
                has_log = log.has_log
            if head is None:
                if self._heads() and not has_log:
                    raise RunDamaged(
                        f"{self._place} holds no whole copy of its run. Name another URL."
                    )
                if self._bucket.lacks_bucket():
                    raise InvalidInput(
                        f"The bucket of {self._place} does not exist. Check its name, or create it."
                    )
                return
            if run_id(place) not in (None, head.run):
                raise RunMismatch(
                    f"{self._place} holds another run than {place}. Name another storage URL, "
                    "or an empty run_dir to continue the remote one."
                )
            if has_log:
                self._check_goes_on_from(head, place)
            else:
                download(self._bucket, head, place)
        except FedcoreError:
            raise
        except Exception as error:
            raise RunFailed(
                f"The storage at {self._place} cannot be read: {error!r}. Check the URL and the "
                "credentials, or run without storage=."
            ) from error

    def push(self, place: Path, *, wait: bool) -> None:
        """Upload what the copy lacks. With `wait`, keep trying for `patience` seconds."""
        began = time.monotonic()
        if not wait and began < self._next_try:
            return
        while True:
            try:
                self._push(place)
                return
            except Exception as error:
                now = time.monotonic()
                # However long it takes to fail, an outage then costs a tenth of the run's time.
                self._next_try = now + max(1, 9 * (now - began))
                if not wait or isinstance(error, FedcoreError) or now > began + self._patience:
                    raise
                time.sleep(0.5)

    def _push(self, place: Path) -> None:
        run = run_id(place)
        assert run is not None
        # Asked each time: a push that seemed to fail may have landed, or another machine's.
        older = self._heads()
        if older[-1:] != ([self._head.name] if self._head else []):
            self._head = self._newest()
            if self._head is not None:
                self._check_goes_on_from(self._head, place)
        with closing(RunReader(place)) as log:
            upload = FolderUpload(self._bucket, place, log, self._head)
            try:
                head = upload.send(run)
            finally:
                self._blobs |= upload.offered
        if self._head is not None and head.seq == self._head.seq:
            return
        self._bucket.put(HEADS, {head.name: manifest.encode(head)})
        self._head = head
        self._bucket.delete(HEADS, set(older) - {head.name})
        self._bucket.delete(BLOBS, self._blobs - (wanted := head.blobs()))
        self._blobs = wanted

    def _heads(self) -> list[str]:
        return sorted(filter(re.compile(r"\d{20}").fullmatch, self._bucket.names(HEADS)))

    def _newest(self) -> Head | None:
        heads = (manifest.decode(self._bucket.get(HEADS, name)) for name in self._heads()[::-1])
        return next((head for head in heads if head is not None), None)

    def _check_goes_on_from(self, head: Head, place: Path) -> None:
        with closing(RunReader(place)) as log:
            rows = log.events(head.seq - 1, head.seq)
        if not rows or digest_of(rows[0][-1]) != head.last_event:
            raise RunMismatch(
                f"The run at {self._place} has gone on elsewhere since {place} was written. "
                "Name an empty run_dir to continue from the remote copy."
            )
