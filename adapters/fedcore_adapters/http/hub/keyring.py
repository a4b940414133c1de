"""Who holds which token. Only digests are kept."""

import hashlib
import hmac
import logging
import re
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from msgspec import MsgspecError, Struct, json

from fedcore.clients import ClientId
from fedcore.errors import InvalidInput, NewerFormat

_log = logging.getLogger(__name__)
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_RELOAD_SECONDS = 0.5


class TokenFile(Struct, frozen=True, kw_only=True):
    format: int = 1
    sites: dict[str, str | None] = {}
    """Each site's digest, or None once it is revoked."""
    watch: str | None = None

    @classmethod
    def read(cls, path: Path) -> "TokenFile":
        try:
            found = json.decode(path.read_bytes(), type=cls)
        except (OSError, MsgspecError) as error:
            raise InvalidInput(
                f"{path} is not a token file ({error}). Make one with `fedcore credentials`."
            ) from None
        if found.format > 1:
            raise NewerFormat(f"{path} has format {found.format}. Upgrade fedcore to read it.")
        return found


class Holder(Struct, frozen=True):
    client: ClientId | None
    """None for the watch token."""
    digest: str


def digest_of(token: str) -> str:
    return "sha256:" + hashlib.sha256(token.encode(errors="replace")).hexdigest()


def check_token(token: object, whose: str) -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,512}", token):
        raise InvalidInput(
            f"{whose} must be 1 to 512 ASCII characters without spaces. "
            "Make one with secrets.token_urlsafe()."
        )
    return token


class Keyring:
    def __init__(self, tokens: Mapping[ClientId, str] | Path, watch_token: str | None) -> None:
        self._lock = threading.RLock()
        self._path = tokens if isinstance(tokens, Path) else None
        self._filed = TokenFile()
        self._read_at = time.monotonic()
        self._digests: dict[ClientId | None, str | None] = {}
        self._holders: dict[str, Holder] = {}
        if isinstance(tokens, Path):
            self._follow(TokenFile.read(tokens))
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
            if (other := self._holders.get(digest)) is not None and other.client != client:
                raise InvalidInput(f"{whose} is also that of {other.client!r}. Give each its own.")
            self._holders.pop(self._digests.get(client) or "", None)
            self._digests[client] = digest
            self._holders[digest] = Holder(client, digest)

    def revoke(self, client: ClientId | None) -> None:
        with self._lock:
            self._holders.pop(self._digests.get(client) or "", None)
            self._digests[client] = None

    def admits(self, client: ClientId) -> bool:
        return self._digests.get(client) is not None

    def valid(self, holder: Holder) -> bool:
        self.refresh()
        return holder.digest in self._holders

    def holder_of(self, token: str) -> Holder | None:
        """The time that the look-up takes depends on the token's hash, never on a true token."""
        self.refresh()
        digest = digest_of(token)
        holder = self._holders.get(digest)
        return holder if holder and hmac.compare_digest(holder.digest, digest) else None

    def refresh(self) -> None:
        if self._path is not None and time.monotonic() - self._read_at > _RELOAD_SECONDS:
            self._read_at = time.monotonic()
            try:
                with self._lock:
                    self._follow(TokenFile.read(self._path))
            except InvalidInput as error:
                _log.warning("Keeping the tokens as they were: %s", error)

    def _follow(self, filed: TokenFile) -> None:
        """Apply what changed in the file, and leave what `grant` and `revoke` did to the rest."""
        before: dict[str | None, str | None] = {None: self._filed.watch}
        after: dict[str | None, str | None] = {None: filed.watch}
        before.update(self._filed.sites.items())
        after.update(filed.sites.items())
        changed = [n for n in before | after if before.get(n, "") != after.get(n, "")]
        for name in changed:
            self.revoke(name)
        for name in changed:
            if (digest := after.get(name)) is not None:
                self.grant(name, digest)
        self._filed = filed
