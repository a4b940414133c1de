"""Which addresses are this machine's own, and so may do without TLS."""

from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address


def as_address(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        address = ip_address(host)
        return getattr(address, "ipv4_mapped", None) or address
    return None


def is_loopback(host: str) -> bool:
    address = as_address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback
