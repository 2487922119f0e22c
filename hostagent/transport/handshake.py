"""Admits a new connection only if its other end is an agent that holds the group's key.

Both ends greet. The caller then proves the key over both greetings, its own first, and the other
end does so last. So a caller that has finished knows that it has been admitted.

The caller then sends one segment of the largest size, and gets it back, which shows that such
packets pass. Its last byte says that it keeps this connection, and not one with smaller segments.
"""

from __future__ import annotations

import enum
import hmac
import os
import select
import socket
import struct
from collections.abc import Generator
from typing import TypeVar

from hostagent.ipc.messages import VERSION

T = TypeVar("T")
Steps = Generator[int, None, T]
"""Work on one socket that never blocks. It yields the `poll` event that it needs to go on."""

# Its size and its first three fields stay, so that any two versions can name each other.
_GREETING = struct.Struct("!9sHHB15s")  # magic, protocol, host, the caller's purpose, nonce
_MAGIC = b"switchsum"
_PROOF_BYTES = 32
_LENGTH = struct.Struct("!H")  # of the padding that follows
_MAX_PADDING = 9216  # only loopback has larger segments
_OTHER_KEY = "it has another key; give all ranks the same SWITCHSUM_TOKEN"
UNEXPECTED = "it is not a host that this group waits for"


class Purpose(enum.IntEnum):
    MESH = 0
    DATA = 1


class HandshakeError(Exception):
    """The text gives the cause."""


def read_exactly(connection: socket.socket, size: int) -> Steps[bytes]:
    """What follows stays in the socket, for whoever gets it next."""
    received = b""
    while len(received) < size:
        yield select.POLLIN
        try:
            data = connection.recv(size - len(received))
        except BlockingIOError:
            continue
        if not data:
            raise HandshakeError("it hung up")
        received += data
    return received


class Handshake:
    """One end's part. It sends too little to fill a socket. Raises HandshakeError or OSError."""

    def __init__(self, connection: socket.socket, own_host: int, key: bytes) -> None:
        self._connection, self._own_host, self._key = connection, own_host, key
        self._own = self._theirs = b""
        self.host: int | None = None  # that the other end claims to be

    def call(self, host: int, purpose: Purpose) -> Steps[None]:
        yield from self._greet(purpose)
        if self.host != host:
            raise HandshakeError(UNEXPECTED)
        self.prove()
        if not (yield from self._verify()):
            raise HandshakeError(_OTHER_KEY)

    def answer(self, callers: range) -> Steps[tuple[int, int]]:
        """Return the proven caller and its purpose. To admit it, go on with `prove`."""
        host, purpose = yield from self._greet(Purpose.MESH)
        if host not in callers:
            raise HandshakeError(UNEXPECTED)
        if not (yield from self._verify()):
            self._connection.sendall(bytes(_PROOF_BYTES))  # so the caller can name the cause too
            raise HandshakeError(_OTHER_KEY)
        return host, purpose

    def prove(self) -> None:
        self._connection.sendall(hmac.digest(self._key, self._own + self._theirs, "sha256"))

    def try_large(self) -> Steps[None]:
        """After `call`. To use the connection, go on with `keep`."""
        segment = self._connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
        size = min(segment - _LENGTH.size, _MAX_PADDING)
        self._connection.sendall(_LENGTH.pack(size) + bytes(size))
        yield from read_exactly(self._connection, _LENGTH.size + size)

    def keep(self) -> None:
        self._connection.sendall(b"k")

    def return_large(self) -> Steps[None]:
        """After `prove`. It ends once the caller keeps the connection."""
        length = yield from read_exactly(self._connection, _LENGTH.size)
        padding = yield from read_exactly(self._connection, _LENGTH.unpack(length)[0])
        self._connection.sendall(length + padding)
        yield from read_exactly(self._connection, 1)

    def _verify(self) -> Steps[bool]:
        expected = hmac.digest(self._key, self._theirs + self._own, "sha256")
        proof = yield from read_exactly(self._connection, _PROOF_BYTES)
        return hmac.compare_digest(expected, proof)

    def _greet(self, purpose: Purpose) -> Steps[tuple[int, int]]:
        self._own = _GREETING.pack(_MAGIC, VERSION, self._own_host, purpose, os.urandom(15))
        self._connection.sendall(self._own)
        self._theirs = yield from read_exactly(self._connection, _GREETING.size)
        magic, version, host, their_purpose, _ = _GREETING.unpack(self._theirs)
        if magic != _MAGIC:
            raise HandshakeError("it is no switchsum agent")
        self.host = host
        if version != VERSION:
            raise HandshakeError(
                f"it speaks protocol {version} and this one {VERSION}; upgrade one"
            )
        return host, their_purpose
