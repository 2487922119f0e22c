"""Admits a new connection only if its other end is an agent that holds the group's key.

Both ends greet. The caller then proves the key over both greetings, its own first, and the other
end does so last. So a caller that has finished knows that it has been admitted.
"""

from __future__ import annotations

import asyncio
import enum
import hmac
import os
import socket
import struct

from hostagent.ipc.messages import VERSION

# Its size and its first three fields stay, so that any two versions can name each other.
_GREETING = struct.Struct("!9sHHB15s")  # magic, protocol, host, the caller's purpose, nonce
_MAGIC = b"switchsum"
_PROOF_BYTES = 32
_OTHER_KEY = "it has another key; give all ranks the same SWITCHSUM_TOKEN"
UNEXPECTED = "it is not a host that this group waits for"


class Purpose(enum.IntEnum):
    MESH = 0
    DATA = 1


class HandshakeError(Exception):
    """The text gives the cause."""


async def read_exactly(connection: socket.socket, size: int) -> bytes:
    """What follows stays in the socket, for whoever gets it next."""
    received = b""
    while len(received) < size:
        if not (
            data := await asyncio.get_running_loop().sock_recv(connection, size - len(received))
        ):
            raise HandshakeError("it hung up")
        received += data
    return received


class Handshake:
    """One end's part, on the event loop. Its methods raise HandshakeError or OSError."""

    def __init__(self, connection: socket.socket, own_host: int, key: bytes) -> None:
        self._connection, self._own_host, self._key = connection, own_host, key
        self._own = self._theirs = b""
        self.host: int | None = None  # that the other end claims to be

    async def call(self, host: int, purpose: Purpose) -> None:
        await self._greet(purpose)
        if self.host != host:
            raise HandshakeError(UNEXPECTED)
        await self.prove()
        if not await self._verify():
            raise HandshakeError(_OTHER_KEY)

    async def answer(self, callers: range) -> tuple[int, int]:
        """Return the proven caller and its purpose. To admit it, go on with `prove`."""
        host, purpose = await self._greet(Purpose.MESH)
        if host not in callers:
            raise HandshakeError(UNEXPECTED)
        if not await self._verify():
            await self._send(bytes(_PROOF_BYTES))  # so that the caller can name the cause too
            raise HandshakeError(_OTHER_KEY)
        return host, purpose

    async def prove(self) -> None:
        await self._send(hmac.digest(self._key, self._own + self._theirs, "sha256"))

    async def _verify(self) -> bool:
        expected = hmac.digest(self._key, self._theirs + self._own, "sha256")
        return hmac.compare_digest(expected, await read_exactly(self._connection, _PROOF_BYTES))

    async def _greet(self, purpose: Purpose) -> tuple[int, int]:
        self._own = _GREETING.pack(_MAGIC, VERSION, self._own_host, purpose, os.urandom(15))
        await self._send(self._own)
        self._theirs = await read_exactly(self._connection, _GREETING.size)
        magic, version, host, their_purpose, _ = _GREETING.unpack(self._theirs)
        if magic != _MAGIC:
            raise HandshakeError("it is no switchsum agent")
        self.host = host
        if version != VERSION:
            raise HandshakeError(
                f"it speaks protocol {version} and this one {VERSION}; upgrade one"
            )
        return host, their_purpose

    async def _send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._connection, data)
