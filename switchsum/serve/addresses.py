"""Which of this machine's addresses the others are to use."""

import socket

from controlplane.api import nic
from controlplane.api.address import is_loopback

_ELSEWHERE = "203.0.113.1"  # reserved for documentation, so only a default route leads there


def leading_to(host: str) -> str | None:
    """This machine's address on the way to `host`. Only the routing table is asked."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 9))
        except (OSError, UnicodeError):
            return None
        return str(probe.getsockname()[0])


def main_address() -> str:
    """That of the default route, or else the only one. Raises ValueError."""
    own = [address for address in nic.addresses(socket.AF_INET) if not is_loopback(address)]
    if len(own) < 2:
        return own[0] if own else "127.0.0.1"
    if address := leading_to(_ELSEWHERE):
        return address
    raise ValueError(f"this machine has the addresses {', '.join(own)}; choose one with --address")
