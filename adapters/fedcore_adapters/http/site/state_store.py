"""The versions of a client's state, which never leave its site.

The coordinator knows only a random key for each version, and names in every assignment the last one
that counted. An update that is rejected or lost is therefore rolled back with no further message. A
key begins with a tag of its run, so that one run's versions never push out another's.

A site keeps up to 5 versions for the current run, and 3 for each of the 8 runs before it, so that
those can be resumed. Without a folder it keeps those of 1 earlier run. Its `state_dir` holds:

    KEY.state                  one version, named by its 16-byte key in hexadecimal
    audit.jsonl, audit.count   the audit log (`audit`), the only part that keeps growing
    last.upload                the last noised update (`last_upload`)
    privacy-ledger.sqlite      the privacy spent (`fedcore.privacy.ledger`)
"""

import hashlib
import secrets
from contextlib import suppress
from pathlib import Path

from fedcore.stores import replace_file

_SUFFIX = ".state"
# A coordinator that recovers may go back to a round before the last.
_COUNTED_KEPT = 3
_UNCOUNTED_KEPT = 2
_OTHER_RUNS_KEPT = 8
_OTHER_RUNS_HELD = 1
"""In memory, where only a fork's parent is of use."""
_TAG_BYTES = 4


class SiteStateStore:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._held: dict[bytes, bytes] = {}
        self._counted: list[bytes] = []
        self._uncounted: list[bytes] = []
        self._inherited: list[bytes] = []
        self._lost: set[bytes] = set()
        self._tag = b""

    def begin(self, run: str) -> None:
        """Go on with this run's versions, and drop those of all but the latest other runs."""
        tag = hashlib.sha256(run.encode()).digest()[:_TAG_BYTES]
        if tag == self._tag:
            return
        self._tag, self._counted, self._uncounted, self._lost = tag, [], [], set()
        runs: dict[bytes, list[bytes]] = {}
        for key in reversed(self._keys()):
            runs.setdefault(key[:_TAG_BYTES], []).insert(0, key)
        self._inherited = runs.pop(tag, [])
        kept = _OTHER_RUNS_HELD if self._folder is None else _OTHER_RUNS_KEPT
        for age, keys in enumerate(runs.values()):
            self._trim(keys, 1 + _UNCOUNTED_KEPT if age < kept else 0)

    def get(self, key: bytes | None) -> bytes | None:
        """Raises `LookupError` for a state that is lost, once; after that it counts as empty."""
        if key is None or key in self._lost:
            return None
        try:
            state = self._held[key] if self._folder is None else self._path(key).read_bytes()
        except (KeyError, OSError):
            self._lost.add(key)
            raise LookupError(
                "the site has lost this client's state, and starts its next turn afresh. "
                "Give it a state_dir= to keep the state across restarts."
            ) from None
        for keys in (self._counted, self._uncounted, self._inherited):
            if key in keys:
                keys.remove(key)
        if key.startswith(self._tag):  # A fork begins with a version that its parent still needs.
            self._counted.append(key)
            self._trim(self._counted, _COUNTED_KEPT)
        return state

    def put(self, state: bytes) -> bytes:
        """The new version's key. It is durable before the coordinator can hear of it."""
        key = self._tag + secrets.token_bytes(16 - _TAG_BYTES)
        if self._folder is None:
            self._held[key] = state
        else:
            replace_file(self._path(key), state)
        self._uncounted.append(key)
        self._trim(self._uncounted, _UNCOUNTED_KEPT)
        # Which versions from before a restart counted is not known, so the newest of them stay.
        room = _COUNTED_KEPT + _UNCOUNTED_KEPT - len(self._counted) - len(self._uncounted)
        self._trim(self._inherited, room)
        return key

    def _keys(self) -> list[bytes]:
        """Of all versions, the oldest first."""
        if self._folder is None:
            return list(self._held)
        written = {}
        for file in self._folder.glob("[0-9a-f]" * 32 + _SUFFIX):
            with suppress(FileNotFoundError):  # Another process may serve another run from here.
                written[bytes.fromhex(file.stem)] = file.stat().st_mtime_ns
        return sorted(written, key=written.__getitem__)

    def _trim(self, keys: list[bytes], kept: int) -> None:
        while len(keys) > kept:
            key = keys.pop(0)
            self._held.pop(key, None)
            if self._folder is not None:
                self._path(key).unlink(missing_ok=True)

    def _path(self, key: bytes) -> Path:
        assert self._folder is not None
        return self._folder / (key.hex() + _SUFFIX)
