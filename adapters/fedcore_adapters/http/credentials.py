"""The folder of keys, certificates and tokens by which a coordinator and its sites know each other.

    authority.pem             the authority's key and certificate
    coordinator/server.pem    the coordinator's key and certificate
    coordinator/ca.pem        the authority's certificate alone
    coordinator/tokens.json   {"format": 1, "sites": {NAME: DIGEST}, "watch": DIGEST}
    sites/NAME.pem            one site's bundle
    watch.token               the read-only token, on one line

A digest is "sha256:" and the hexadecimal SHA-256 of a token, or null for a revoked site. It needs
no salt, since a token has 256 random bits. A bundle is the three lines "fedcore bundle 1", "site:
NAME" and "token: TOKEN", and then in PEM the site's key, its certificate and the authority's
certificate. Keys are on the curve P-256. Only its owner may read a file.
"""

import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from filelock import FileLock
from msgspec import json, structs

from fedcore.errors import InvalidInput
from fedcore.settings import whole_number
from fedcore.stores import sync_file
from fedcore_adapters.http.authority import Authority
from fedcore_adapters.http.tls import Bundle, read_text
from fedcore_adapters.http.tokens import TokenFile, digest_of

_SITE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Credentials:
    """A folder with a private certificate authority, and all certificates and tokens.

    This is [`fedcore credentials`](../cli.md#fedcore-credentials) from Python, whose help says who
    gets each file. `folder` may also be just the coordinator's part of such a folder.
    """

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder)
        alone = (self.folder / "tokens.json").exists()  # The coordinator was given only its part.
        own = self.folder if alone else self.folder / "coordinator"
        self.tokens = own / "tokens.json"
        """The file of the tokens' digests, for `Coordinator(tokens=)`."""
        self.certificate = own / "server.pem"
        """The coordinator's key and certificate, for `serve(certificate=)`."""
        self.ca = own / "ca.pem"
        """The authority's certificate, for `serve(client_ca=)`."""
        self.watch_token = self.folder / "watch.token"
        """The file that holds the watch token."""
        self._authority = self.folder / "authority.pem"

    def bundle(self, site: str) -> Path:
        """The path of a site's bundle, for `join(bundle=)`."""
        return self.folder / "sites" / f"{site}.pem"

    def issue(
        self, *, sites: Sequence[str] = (), hosts: Sequence[str] = (), days: int = 825
    ) -> list[Path]:
        """Create whatever the folder lacks, add sites, and return the paths of the files written.

        Args:
            sites: The sites to make a bundle for. One that has a bundle must be revoked first.
            hosts: Every name and address by which sites reach the coordinator. They replace those
                of an earlier call. The certificate is always valid for loopback too.
            days: How long the new certificates last, at most the authority's 3650 days.
        """
        for setting, names in (("sites", sites), ("hosts", hosts)):
            if isinstance(names, str):
                raise InvalidInput(f"{setting}= takes a list of names. Write [{names!r}].")
        if whole_number("days", days, at_least=1) > 3650:
            raise InvalidInput(f"days is {days}, but the authority itself lasts 3650.")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._lock():
            new = not self.tokens.exists()
            tokens = TokenFile() if new else TokenFile.read(self.tokens)
            _check_names(sites, tokens)
            files: dict[Path, str] = {}
            if new and not self._authority.exists():
                files[self._authority] = Authority.create().private_pem()
            authority = Authority.from_pem(files.get(self._authority) or read_text(self._authority))
            if new:
                files[self.ca] = authority.public_pem()
                files[self.watch_token] = (watch := _new_token()) + "\n"
                tokens = structs.replace(tokens, watch=digest_of(watch))
            if new or hosts:
                files[self.certificate] = authority.for_server([*hosts, *_LOOPBACK], days)
            for site in sites:
                pem = authority.for_site(site, days) + authority.public_pem()
                files[self.bundle(site)] = Bundle(site, token := _new_token(), pem).text()
                tokens.sites[site] = digest_of(token)
            return self._save(files, tokens)

    def revoke(self, *sites: str) -> None:
        """Withdraw these sites' tokens. A running coordinator shuts them out within a second."""
        with self._existing_tokens() as tokens:
            if unknown := [site for site in sites if site not in tokens.sites]:
                known = ", ".join(tokens.sites)
                raise InvalidInput(f"There is no site {unknown[0]!r}. The sites are: {known}.")
            tokens.sites.update(dict.fromkeys(sites))
            self._save({}, tokens)

    def renew_watch_token(self) -> None:
        """Replace the watch token with a new one."""
        with self._existing_tokens() as tokens:
            token = _new_token()
            renewed = structs.replace(tokens, watch=digest_of(token))
            self._save({self.watch_token: token + "\n"}, renewed)

    @contextmanager
    def _existing_tokens(self) -> Iterator[TokenFile]:
        TokenFile.read(self.tokens)  # Refuse a wrong folder before the lock leaves a file in it.
        with self._lock():
            yield TokenFile.read(self.tokens)

    def _lock(self) -> FileLock:
        return FileLock(self.folder / ".lock")

    def _save(self, files: dict[Path, str], tokens: TokenFile) -> list[Path]:
        """The digests go last, so that a token is valid only once its file exists."""
        files[self.tokens] = json.format(json.encode(tokens)).decode() + "\n"
        for path, text in files.items():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(dir=path.parent)  # Only its owner may read it.
            with os.fdopen(descriptor, "wb") as file:
                file.write(text.encode())
                file.flush()
                sync_file(descriptor)
            Path(partial).replace(path)
        return list(files)


def _check_names(sites: Sequence[str], tokens: TokenFile) -> None:
    # Some file systems ignore case, and one bundle would then overwrite another.
    taken = {name.lower() for name, digest in tokens.sites.items() if digest is not None}
    for site in sites:
        if not _SITE_NAME.fullmatch(site):
            raise InvalidInput(
                f"{site!r} cannot name a site. Use up to 64 letters, digits, '.', '_' and '-'."
            )
        if site.lower() in taken:
            raise InvalidInput(f"The site {site!r} has a token already. Revoke that one first.")
        taken.add(site.lower())


def _new_token() -> str:
    return secrets.token_urlsafe(32)
