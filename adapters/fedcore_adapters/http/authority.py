"""A private certificate authority, which vouches for one coordinator and its sites."""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedcore.errors import InvalidInput
from fedcore_adapters.http.addresses import as_address
from fedcore_adapters.http.tls import SITE_URI

_AUTHORITY_DAYS = 3650
_CLOCK_SKEW = timedelta(days=1)
_APPLE_DAYS = 825
"""Apple's systems refuse a server's certificate that is valid for longer, from first to last."""


class Authority:
    def __init__(self, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
        self._key = key
        self._certificate = certificate

    @classmethod
    def create(cls) -> "Authority":
        key, name = _new_key(), _name(f"fedcore authority {secrets.token_hex(4)}")
        draft = _draft(name, name, key, _AUTHORITY_DAYS, signs=True)
        return cls(key, draft.sign(key, hashes.SHA256()))

    @classmethod
    def from_pem(cls, pem: str) -> "Authority":
        try:
            key = serialization.load_pem_private_key(pem.encode(), None)
            if isinstance(key, ec.EllipticCurvePrivateKey):
                return cls(key, x509.load_pem_x509_certificate(pem.encode()))
        except (ValueError, TypeError):
            pass
        raise InvalidInput("The authority's file is damaged. Restore it, or use a new folder.")

    def public_pem(self) -> str:
        return self._certificate.public_bytes(serialization.Encoding.PEM).decode()

    def private_pem(self) -> str:
        return _pem(self._key, self._certificate)

    def for_server(self, hosts: Sequence[str], days: int) -> str:
        """A new key and its certificate, in PEM."""
        names = list(map(_host_name, hosts))
        return self._issue("coordinator", names, ExtendedKeyUsageOID.SERVER_AUTH, days)

    def for_site(self, site: str, days: int) -> str:
        """Good for a client only, so that no site can pose as the coordinator."""
        names = [x509.UniformResourceIdentifier(SITE_URI + site)]
        return self._issue(site, names, ExtendedKeyUsageOID.CLIENT_AUTH, days)

    def _issue(
        self, subject: str, names: Sequence[x509.GeneralName], use: x509.ObjectIdentifier, days: int
    ) -> str:
        key = _new_key()
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        draft = (
            _draft(_name(subject), self._certificate.subject, key, days, signs=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage([use]), critical=False)
            .add_extension(issuer, critical=False)
        )
        return _pem(key, draft.sign(self._key, hashes.SHA256()))


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int, signs: bool
) -> x509.CertificateBuilder:
    start, span = datetime.now(UTC) - _CLOCK_SKEW, timedelta(days=days) + _CLOCK_SKEW
    if days <= _APPLE_DAYS:  # Both ends count, hence the second.
        span = min(span, timedelta(days=_APPLE_DAYS, seconds=-1))
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs,
        crl_sign=signs,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + span)
        .add_extension(x509.BasicConstraints(signs, 0 if signs else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _host_name(host: str) -> x509.GeneralName:
    if (address := as_address(host)) is not None:
        return x509.IPAddress(address)
    try:
        name = host.encode("idna").decode()
    except UnicodeError:
        name = ""
    if not name or not all(c.isalnum() or c in "-_.*" for c in name):
        raise InvalidInput(f"{host!r} is not a host name or an IP address. Leave out any port.")
    return x509.DNSName(name)


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _name(common: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common)])


def _pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> str:
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (secret + certificate.public_bytes(pem)).decode()
