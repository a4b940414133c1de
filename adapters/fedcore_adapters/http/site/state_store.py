"""A client's state, which never leaves its site.

The coordinator knows only a random key for each version, and names in every assignment the last one
that counted. An update that is rejected or lost is so rolled back without a word.
"""

import os
import secrets
from pathlib import Path

from fedcore.errors import InvalidInput
from fedcore.stores import replace_file

_SUFFIX = ".state"
# A coordinator that recovers may go back to a round before the last.
_COUNTED_KEPT = 3
_UNCOUNTED_KEPT = 2


class SiteStateStore:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._held: dict[bytes, bytes] = {}
        self._counted: list[bytes] = []
        self._uncounted: list[bytes] = []
        self._inherited: list[bytes] = []
        self._lost: set[bytes] = set()
        if folder is not None:
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                files = sorted(folder.glob("[0-9a-f]" * 32 + _SUFFIX), key=os.path.getmtime)
                self._inherited = [bytes.fromhex(file.stem) for file in files]
            except OSError as error:
                raise InvalidInput(f"state_dir cannot be used: {error}") from None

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
        self._counted.append(key)
        self._trim(self._counted, _COUNTED_KEPT)
        return state

    def put(self, state: bytes) -> bytes:
        """The new version's key. It is durable before the coordinator can hear of it."""
        key = secrets.token_bytes(16)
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

    def _trim(self, keys: list[bytes], kept: int) -> None:
        while len(keys) > kept:
            key = keys.pop(0)
            self._held.pop(key, None)
            if self._folder is not None:
                self._path(key).unlink(missing_ok=True)

    def _path(self, key: bytes) -> Path:
        assert self._folder is not None
        return self._folder / (key.hex() + _SUFFIX)
