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

BODY_BYTES = 64 << 10

_MAGIC = b"\xf5sum"
_FIELDS = struct.Struct("!4sIQQQQBBQIII")
_CHECK = struct.Struct("!I")
HEADER_BYTES = _FIELDS.size + _CHECK.size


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


def check(body: bytes | bytearray | memoryview) -> int:
    return zlib.crc32(body)


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._salt: int | None = None
        self.damaged = 0  # frames; several in a row without a readable header count as one
        self.searching = False  # for a header, after one that was damaged

    def feed(self, data: bytes) -> Iterator[tuple[Header, bytearray | None]]:
        """Yield each frame whose header is intact, with None in place of a damaged body."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= HEADER_BYTES:
            if (header := self._header()) is None:
                self.damaged += not self.searching
                self.searching = True
                found = buffer.find(_MAGIC, 1)
                del buffer[: found if found > 0 else 1 - len(_MAGIC)]
                continue
            self.searching, self._salt = False, header.salt
            if len(buffer) < (end := HEADER_BYTES + header.length):
                return
            body = buffer[HEADER_BYTES:end]
            del buffer[:end]
            intact = check(body) == header.body_check
            self.damaged += not intact
            yield header, body if intact else None

    def _header(self) -> Header | None:
        fields = self._buffer[: _FIELDS.size]
        if (check(fields),) != _CHECK.unpack_from(self._buffer, _FIELDS.size):
            return None
        magic, *values = _FIELDS.unpack(fields)
        header = Header(*values)
        ours = magic == _MAGIC and self._salt in (None, header.salt)
        return header if ours and header.length <= BODY_BYTES else None
