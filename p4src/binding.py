"""How a sender binds its UDP address to an inner one, by which a server's program then knows it.

    sender                              server
      HELLO                        ->
                                   <-   CHALLENGE   stamp, cookie
      ANSWER   inner, proof        ->
                                   <-   ACCEPT      proof

The cookie holds only for the address that it was sent to. A proof takes the inner address's key,
which the controller derives from the server's secret. No reply is longer than what caused it.
"""

import enum
import hmac
import ipaddress
import struct
from typing import NamedTuple, Self

MARK = b"\xffbnd"  # as in address_map.h. No version of the slot protocol starts like this.
SERVER_ADDRESS, SERVER_PORT = "192.0.0.8", 1  # the server's own inner address (RFC 7600's dummy)
SECRET_BYTES = 32
RENEWAL_SECONDS, LIFETIME_SECONDS = 10.0, 60.0  # of a binding. NATs forget after 30 s or more.

_LAYOUT = struct.Struct("!4sB6sQ16s16s")
MESSAGE_BYTES = _LAYOUT.size


class Kind(enum.IntEnum):
    HELLO = 1
    CHALLENGE = 2
    ANSWER = 3
    ACCEPT = 4


class Message(NamedTuple):
    kind: Kind
    inner: bytes = b""
    stamp: int = 0
    """When the challenge was made, on the server's clock."""
    cookie: bytes = b""
    proof: bytes = b""

    @classmethod
    def parse(cls, datagram: bytes) -> Self | None:
        try:
            mark, kind, *fields = _LAYOUT.unpack_from(datagram)
            return cls(Kind(kind), *fields) if mark == MARK else None
        except (struct.error, ValueError):
            return None

    def pack(self, size: int = 0) -> bytes:
        """Padded to `size`, which shows whether packets that large pass."""
        return _LAYOUT.pack(MARK, *self).ljust(size, b"\0")

    def signed(self, key: bytes) -> Self:
        return self._replace(proof=digest(key, self._replace(proof=b"").pack()))

    def proves(self, key: bytes) -> bool:
        return hmac.compare_digest(self.proof, self.signed(key).proof)


def pack_inner(address: str, udp_port: int) -> bytes:
    return ipaddress.IPv4Address(address).packed + udp_port.to_bytes(2)


def digest(key: bytes, data: bytes) -> bytes:
    return hmac.digest(key, data, "sha256")[:16]


def key_for(secret: bytes, inner: bytes) -> bytes:
    return digest(secret, inner)
