"""Frames on a byte stream: their layout, their checks, and finding the next one after damage.

    magic | the fields of `Header` | CRC-32 of all that | body, of up to BODY_BYTES

A length is believed only once its header's check has passed.
"""

from __future__ import annotations

import enum
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

BODY_BYTES = 256 << 10  # a piece of gossip fits

_MAGIC = b"\xf5sum"
_FIELDS = struct.Struct("!4sIQQQQBBQIII")
_CHECK = struct.Struct("!I")
HEADER_BYTES = _FIELDS.size + _CHECK.size
_GMAC, _NONCE = AESGCM(b"switchsum frames"), bytes(12)  # against damage only, so no secret
_NO_BODY = np.empty(0, np.uint8)


class Flag(enum.IntEnum):
    """The bits of `Header.flags`."""

    LAST = 1  # the frame ends a message
    ASK = 2  # answer on this route at once


class Header(NamedTuple):
    salt: int  # random for each stream, so that a body cannot pass for a frame
    serial: int  # counts the frames on this route
    echo: int  # the last serial that the sender has read on this route
    number: int  # counts the frames that must arrive, over all routes; 0 for any other
    acknowledged: int  # the sender has all frames up to this number
    flags: int
    kind: int  # this and the next two are the message's tag
    collective: int
    attempt: int
    length: int
    body_check: int

    def pack(self) -> bytes:
        fields = _FIELDS.pack(_MAGIC, *self)
        return fields + _CHECK.pack(zlib.crc32(fields))


def check(body: bytes | memoryview) -> int:
    """32 bits of its GMAC, which OpenSSL computes four times as fast as zlib does a CRC."""
    return int.from_bytes(_GMAC.encrypt(_NONCE, b"", body)[: _CHECK.size])


class Decoder:
    def __init__(self) -> None:
        self._rest = b""  # less than a header
        self._header: Header | None = None  # of the frame that is arriving
        self._body = _NO_BODY
        self._salt: int | None = None
        self.gap = _NO_BODY.data  # what that body still lacks, to be read straight into
        self.damaged = 0  # frames; several in a row without a readable header count as one
        self.searching = False  # for a header, after one that was damaged

    def feed(self, filled: int, data: bytes) -> Iterator[tuple[Header, Bytes | None]]:
        """So many bytes have been put into `gap`, and `data` has come after all of that.

        Yield each frame whose header is intact, with None in place of a damaged body.
        """
        self.gap, data, at = self.gap[filled:], self._rest + data, 0
        while not self.gap:
            if (header := self._header) is not None:
                body, self._header, self._body = self._body, None, _NO_BODY
                self.gap, intact = _NO_BODY.data, check(body.data) == header.body_check
                self.damaged += not intact
                yield header, body if intact else None
            if len(data) - at < HEADER_BYTES:
                break
            if (header := self._read_header(data, at)) is None:
                self.damaged += not self.searching
                self.searching = True
                found = data.find(_MAGIC, at + 1)
                at = found if found > 0 else len(data) + 1 - len(_MAGIC)
                continue
            self.searching, self._salt = False, header.salt
            self._header, self._body = header, np.empty(header.length, np.uint8)
            part = data[at + HEADER_BYTES : at + HEADER_BYTES + header.length]
            self._body.data[: len(part)] = part
            self.gap, at = self._body.data[len(part) :], at + HEADER_BYTES + len(part)
        self._rest = data[at:]

    def _read_header(self, data: bytes, at: int) -> Header | None:
        fields = data[at : at + _FIELDS.size]
        if (zlib.crc32(fields),) != _CHECK.unpack_from(data, at + _FIELDS.size):
            return None
        magic, *values = _FIELDS.unpack(fields)
        header = Header(*values)
        ours = magic == _MAGIC and self._salt in (None, header.salt)
        return header if ours and header.length <= BODY_BYTES else None
