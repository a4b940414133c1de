"""Who holds which token. Only digests are kept."""

import hmac
import logging
import re
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from fedcore.clients import ClientId
from fedcore.errors import InvalidInput
from fedcore_adapters.http.tokens import TokenFile, check_token, digest_of

_log = logging.getLogger(__name__)
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_RELOAD_SECONDS = 0.5


class Caller(Struct, frozen=True):
    client: ClientId | None
    """None for the watch token."""
    digest: str


class TokenStore:
    def __init__(self, tokens: Mapping[ClientId, str] | Path, watch_token: str | None) -> None:
        self._lock = threading.RLock()
        self._path = tokens if isinstance(tokens, Path) else None
        self._filed = TokenFile()
        self._read_at = time.monotonic()
        self._digests: dict[ClientId | None, str | None] = {}
        self._callers: dict[str, Caller] = {}
        if isinstance(tokens, Path):
            if faults := self._follow(TokenFile.read(tokens)):
                raise faults[0]
        else:
            for client, token in tokens.items():
                self.grant(client, token)
        if watch_token is not None:
            self.grant(None, watch_token)

    def sites(self) -> list[ClientId]:
        """Revoked ones too, since they stay in the run's roster."""
        with self._lock:
            return [client for client in self._digests if client is not None]

    def grant(self, client: ClientId | None, token: str) -> None:
        """`token` may be a digest already. It replaces the one that the holder had."""
        whose = "The watch token" if client is None else f"The token of {client!r}"
        digest = token if _DIGEST.fullmatch(check_token(token, whose)) else digest_of(token)
        with self._lock:
            if (other := self._callers.get(digest)) is not None and other.client != client:
                raise InvalidInput(f"{whose} is also that of {other.client!r}. Give each its own.")
            self._callers.pop(self._digests.get(client) or "", None)
            self._digests[client] = digest
            self._callers[digest] = Caller(client, digest)

    def revoke(self, client: ClientId | None) -> None:
        with self._lock:
            self._callers.pop(self._digests.get(client) or "", None)
            self._digests[client] = None

    def admits(self, client: ClientId) -> bool:
        return self._digests.get(client) is not None

    def valid(self, caller: Caller) -> bool:
        self.refresh()
        return caller.digest in self._callers

    def caller_of(self, token: str) -> Caller | None:
        """The time that the look-up takes depends on the token's hash, never on a true token."""
        self.refresh()
        digest = digest_of(token)
        caller = self._callers.get(digest)
        return caller if caller and hmac.compare_digest(caller.digest, digest) else None

    def refresh(self, *, now: bool = False) -> None:
        if self._path is not None and (now or time.monotonic() - self._read_at > _RELOAD_SECONDS):
            self._read_at = time.monotonic()
            try:
                with self._lock:
                    for fault in self._follow(TokenFile.read(self._path)):
                        _log.warning("Refusing an entry of %s: %s", self._path, fault)
            except InvalidInput as error:
                _log.warning("Keeping the tokens as they were: %s", error)

    def _follow(self, filed: TokenFile) -> list[InvalidInput]:
        """Apply what changed in the file, and leave what `grant` and `revoke` did to the rest.

        A faulty entry leaves its holder without a token, and holds up no other. Returns the faults.
        """
        before: dict[str | None, str | None] = {None: self._filed.watch}
        after: dict[str | None, str | None] = {None: filed.watch}
        before.update(self._filed.sites.items())
        after.update(filed.sites.items())
        changed = [n for n in before | after if before.get(n, "") != after.get(n, "")]
        for name in changed:
            self.revoke(name)
        faults = []
        for name in changed:
            try:
                if (digest := after.get(name)) is not None:
                    self.grant(name, digest)
            except InvalidInput as fault:
                faults.append(fault)
        self._filed = filed
        return faults
