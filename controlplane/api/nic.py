"""What a machine's network cards say about themselves."""

import functools
import socket
import time

import psutil

_FRESH_SECONDS = 10


def addresses() -> dict[str, str]:
    """The interface of each IPv4 address."""
    return {
        each.address: interface
        for interface, found in psutil.net_if_addrs().items()
        for each in found
        if each.family == socket.AF_INET
    }


def nominal_rate(address: str) -> float:
    """Bits a second, or 0 if the card does not say. Clouds and traffic shapers make it wrong."""
    return _nominal_rate(address, time.monotonic() // _FRESH_SECONDS)


@functools.lru_cache(16)
def _nominal_rate(address: str, period: float) -> float:
    """Asking every card is too slow to repeat for each process group."""
    card = psutil.net_if_stats().get(addresses().get(address, ""))
    return card.speed * 1e6 if card else 0.0
