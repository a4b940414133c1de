"""The last noised update. Fresh noise on a repeated turn would cost privacy, and give nothing."""

import hashlib
from pathlib import Path

from msgspec import msgpack, structs

from fedcore.stores import replace_file
from fedcore_adapters.http.protocol import RunInfo, SiteAssignment
from fedcore_adapters.http.spool import Spool

_HEAD = b"fedcore upload 1\n"


def turn_key(info: RunInfo, assignment: SiteAssignment, stages: list[str]) -> bytes:
    """The same when a site or its coordinator has restarted, and the turn is asked for again.

    `stages` include the site's own, since bytes made under weaker noise may never have left.
    """
    asked = structs.replace(assignment, id="", notes={}), sorted(assignment.notes.items())
    turn = (info.run or info.session, info.client, info.terms, stages, asked)
    return _HEAD + hashlib.sha256(msgpack.encode(turn, order="deterministic")).digest()


class LastUpload:
    def __init__(self, folder: Path | None) -> None:
        self._path = None if folder is None else folder / "last.upload"
        self._held = b""

    def get(self, key: bytes) -> bytes | None:
        if self._path is None:
            return self._held[len(key) :] if self._held.startswith(key) else None
        if not self._path.exists():
            return None
        with self._path.open("rb") as file:
            return file.read() if file.read(len(key)) == key else None

    def put(self, key: bytes, upload: Spool) -> None:
        kept = key + upload.read_at(0, upload.size)
        if self._path is None:
            self._held = kept
        else:
            replace_file(self._path, kept)
