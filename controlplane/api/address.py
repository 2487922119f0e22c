"""HOST:PORT, as gRPC's clients and servers are given it."""

import ipaddress
import re

_ADDRESS = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9_.-]+):([0-9]{1,5})", re.IGNORECASE)


def split_address(text: str) -> tuple[str, int]:
    """The host (an IPv6 one in its brackets) and the port. Raises ValueError."""
    match = _ADDRESS.fullmatch(text)
    if not match or int(match[2]) > 65535:
        raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:48865")
    return match[1], int(match[2])


def unicast(text: str) -> str:
    """The usual form of an IP address that a machine can have. Raises ValueError."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise ValueError(f"{text[:64]!r} is not an IP address") from None
    reserved = address.is_reserved and not address.is_loopback
    if address.is_unspecified or address.is_multicast or reserved:
        raise ValueError(f"{address} is no machine's address")
    return str(address)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
