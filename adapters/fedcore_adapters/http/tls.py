"""TLS contexts from PEM files, and the one file that a site is given."""

import re
import ssl
from pathlib import Path

from msgspec import Struct

from fedcore.errors import InvalidInput, NewerFormat

SITE_URI = "fedcore:site:"
"""Starts the alternative name that ties a client certificate to one site."""

_HEAD = re.compile(r"fedcore bundle (\d{1,9})\n(?:site: (\S+)\ntoken: (\S+)\n)?")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----\n?")


class Bundle(Struct, frozen=True):
    """A site's credential, in the format that `credentials` describes."""

    site: str
    token: str
    pem: str

    @classmethod
    def read(cls, path: Path) -> "Bundle":
        text = read_text(path)
        head = _HEAD.match(text)
        if head and int(head[1]) > 1:
            raise NewerFormat(f"{path} has format {head[1]}. Upgrade fedcore to read it.")
        if not head or not head[3] or not _CERTIFICATE.search(text):
            raise InvalidInput(f"{path} is not a site's bundle from `fedcore credentials`.")
        return cls(head[2], head[3], text[head.end() :])

    @property
    def authority(self) -> str:
        return str(_CERTIFICATE.findall(self.pem)[-1])

    def text(self) -> str:
        return f"fedcore bundle 1\nsite: {self.site}\ntoken: {self.token}\n{self.pem}"

    def __repr__(self) -> str:
        return f"Bundle(site={self.site!r})"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None


def new_context(protocol: "ssl._SSLMethod") -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    return context


def trusting(protocol: "ssl._SSLMethod", pem: str, source: object) -> ssl.SSLContext:
    """A context that trusts these authorities and no others."""
    context = new_context(protocol)
    try:
        context.load_verify_locations(cadata="\n".join(_CERTIFICATE.findall(pem)))
    except (ssl.SSLError, ValueError, TypeError):
        raise InvalidInput(f"{source} holds no certificate in PEM form.") from None
    return context


def present(context: ssl.SSLContext, certificate: Path, key: Path | None = None) -> None:
    try:
        # Without a password, OpenSSL would ask for an encrypted key's on the terminal.
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InvalidInput(
            f"{certificate} and its key cannot be loaded: {error}. Both must be in PEM form, "
            "and the key without a password."
        ) from None
