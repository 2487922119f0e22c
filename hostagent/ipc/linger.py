"""A rank's last messages to its agent, which depend on its exit status. See `linger.h`."""

from __future__ import annotations

import socket

from hostagent.engine._native import lib


def at_exit(connection: socket.socket, message: bytes, seconds: float, always: bool) -> bool:
    return bool(lib.linger_at_exit(connection.fileno(), message, len(message), seconds, always))


def now(status: int) -> None:
    lib.linger_now(status)
