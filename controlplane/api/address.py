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


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
