"""The socket on which an agent talks to switches. `switchsum doctor` tries the way with one too."""

from __future__ import annotations

import contextlib
import socket
import struct

from controlplane.api.nic import family_of
from hostagent.ipc.ports import Ports, PortsError, claim

_SO_SNDBUFFORCE, _SO_RCVBUFFORCE, _UDP_GRO = 32, 33, 104
SOCKET_BYTES = 8 << 20


def open_socket(address: str, ports: Ports | None = None) -> socket.socket:
    """A UDP socket with batched reads, and buffers as large as this process may have.

    Raises PortsError or OSError.
    """
    udp = socket.socket(family_of(address), socket.SOCK_DGRAM)
    for forced, plain in (_SO_SNDBUFFORCE, socket.SO_SNDBUF), (_SO_RCVBUFFORCE, socket.SO_RCVBUF):
        try:
            udp.setsockopt(socket.SOL_SOCKET, forced, SOCKET_BYTES)
        except PermissionError:
            udp.setsockopt(socket.SOL_SOCKET, plain, SOCKET_BYTES)
    with contextlib.suppress(OSError):  # Linux before 5.0 reads one datagram a call
        udp.setsockopt(socket.IPPROTO_UDP, _UDP_GRO, 1)
    udp.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 50_000))
    try:
        claim(lambda port: udp.bind((address, port)), ports, "UDP")
    except (OSError, PortsError):
        udp.close()
        raise
    return udp
