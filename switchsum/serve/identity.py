"""What tells this machine from others, whatever its name and address."""

import contextlib
import hmac
import socket
from pathlib import Path

import psutil


def machine_id() -> str:
    """A digest of the installation's id, which is not to leave the machine; empty without one."""
    for path in "/etc/machine-id", "/var/lib/dbus/machine-id":
        with contextlib.suppress(OSError):
            if found := Path(path).read_bytes().strip():
                return hmac.digest(found, b"switchsum server", "sha256")[:16].hex()
    return ""


def cards(address: str) -> list[str]:
    """The hardware addresses of the card that has `address`, and of the real cards in use.

    Other virtual ones, such as a container engine's bridge, may be alike on all clones.
    """
    found = set()
    for name, entries in psutil.net_if_addrs().items():
        own = {each.address.partition("%")[0] for each in entries}
        in_use = any(
            each.family == socket.AF_INET and not each.address.startswith("169.254.")
            for each in entries
        )
        for mac in (each.address for each in entries if each.family == psutil.AF_LINK):
            if mac.strip("0:") and (address in own or (in_use and _is_real(name, mac))):
                found.add(mac)
    return sorted(found)


def _is_real(name: str, mac: str) -> bool:
    card = Path("/sys/class/net", name)  # which may show another namespace's card of that name
    try:
        return (card / "device").exists() and (card / "address").read_text().strip() == mac
    except OSError:
        return False
