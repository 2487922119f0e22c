"""Where a rank finds its host's agent."""

from __future__ import annotations

import os
import socket
import struct


def socket_address(name: str | None) -> str:
    """An abstract Unix address: one for each network namespace, and gone with its process."""
    return f"\0switchsum/agent/{name or os.geteuid()}"


def _peer(connection: socket.socket) -> tuple[int, ...]:
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def peer_pid(connection: socket.socket) -> int:
    """The other end's process, in this one's PID namespace. 0 if it lies outside."""
    return _peer(connection)[0]


def peer_is_trusted(connection: socket.socket) -> bool:
    """Abstract sockets have no permissions, so each end checks who runs the other."""
    return _peer(connection)[1] in (0, os.geteuid())


def connect(name: str | None) -> socket.socket | None:
    """Connect to the agent, or return None if there is none."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.connect(socket_address(name))
    except ConnectionRefusedError:
        connection.close()
        return None
    return connection
