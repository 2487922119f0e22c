"""Keeps the ports that an agent listens on within a range, which a firewall can then allow."""

from __future__ import annotations

import errno
import functools
import re
import secrets
import socket
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from controlplane.api.nic import family_of

T = TypeVar("T")

_LOWEST, _HIGHEST = 1024, 65535


class PortsError(Exception):
    """No port can be had. The text names the cause and the cure."""


class Ports(NamedTuple):
    """Both ends belong to the range."""

    low: int
    high: int

    def __str__(self) -> str:
        return f"{self.low}-{self.high}"

    @staticmethod
    def parse(text: str) -> Ports:
        """Raises ValueError."""
        if ends := re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text):
            low, high = map(int, ends.groups())
            if _LOWEST <= low <= high <= _HIGHEST:
                return Ports(low, high)
        raise ValueError(
            f"SWITCHSUM_PORTS is {text!r}; set it to LOW-HIGH between {_LOWEST} and {_HIGHEST}, "
            "such as 61000-61099"
        )


def common(agents: Ports | None, ranks: Ports | None) -> Ports | None:
    """The ports that both allow, where None allows all. Raises PortsError."""
    if agents is None or ranks is None:
        return agents or ranks
    both = Ports(max(agents.low, ranks.low), min(agents.high, ranks.high))
    if both.low > both.high:
        raise PortsError(
            f"SWITCHSUM_PORTS is {ranks} for the job and {agents} for its agent; "
            "make them overlap, or unset the job's"
        )
    return both


def claim(bind: Callable[[int], T], ports: Ports | None, protocol: str) -> T:
    """Call `bind` with one port after another, until one is free. Raises PortsError or OSError."""
    if ports is None:
        return bind(0)
    count = ports.high - ports.low + 1
    # Not from the lowest, or each group would get the late packets of the one before it.
    first = secrets.randbelow(count)
    for offset in range(count):
        try:
            return bind(ports.low + (first + offset) % count)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise PortsError(
        f"every {protocol} port of SWITCHSUM_PORTS={ports} is in use on {socket.gethostname()}; "
        "widen the range, as each process group on a host takes one"
    )


def listen(address: str, ports: Ports | None, backlog: int) -> socket.socket:
    """A TCP listener. Raises PortsError or OSError."""
    create = functools.partial(socket.create_server, family=family_of(address), backlog=backlog)
    return claim(lambda port: create((address, port)), ports, "TCP")
