"""What a rank and its agent say to each other, one Unix datagram a message.

A message is a byte for its kind, then its body. Set-up messages are JSON, checked by pydantic;
those of a collective are packed, because they are on the path of every step.
"""

from __future__ import annotations

import math
import struct
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field

from p4src.protocol import BLOCK_BYTES

# From the rank.
HELLO, JOIN, SUBMIT, FREE, BYE = b"H", b"J", b"S", b"F", b"B"
LOSSES, GOSSIP = b"L", b"G"  # each opens a connection that carries nothing else
# From the agent.
WELCOME, READY, PROGRESS, DONE, ALSO_DONE, PULSE, NOTE, DEATH, ERROR = (
    bytes([k]) for k in b"wrpda.nxe"
)

MOST_RANKS = 1024
MOST_LOCAL_RANKS = 64
MOST_16_BIT_RANKS = 64  # which leaves each a sign and 9 bits
MOST_BLOCKS = (64 << 30) // BLOCK_BYTES
SMALL_BYTES = 4096  # tensors up to this size are gathered whole
MESSAGE_BYTES = 1 << 17

Name = Annotated[str, Field(min_length=1, max_length=128)]
Path = Literal["switch", "peer"]
PATHS: tuple[Path, ...] = ("switch", "peer")


class Hello(BaseModel, frozen=True):
    protocol: int
    group: Name
    address: Name  # where this host meets the others, unless the agent has an address of its own
    spare: Name | None = None  # its address on a second network that the hosts share


class Host(BaseModel, frozen=True):
    """The body of WELCOME: where the agent waits for the group's other agents."""

    agent: Name  # random: ranks that see the same one share a host
    name: Name
    # Addresses and TCP ports: on the fabric, then perhaps on a second network.
    ends: tuple[tuple[Name, Annotated[int, Field(gt=0, lt=65536)]], ...] = Field(
        min_length=1, max_length=2
    )


class Join(BaseModel, frozen=True):
    job: Name
    rank: int = Field(ge=0)
    hosts: list[Host] = Field(min_length=1, max_length=MOST_RANKS)
    placement: list[int] = Field(min_length=1, max_length=MOST_RANKS)  # each rank's host
    labels: list[int] = Field(max_length=MOST_RANKS)  # each rank's number in the whole job
    key: Name
    timeout: float = Field(gt=0)
    controller: str | None
    token: str | None
    ca: str | None
    precision: Literal[16, 32] = 32  # bits in a lane
    forced: Literal["peer", "gossip"] | None = None  # a path for which the group wants no leases


_SUBMIT = struct.Struct("<cdIIc2sH")


class Submit(NamedTuple):
    """A rank's part in a collective.

    With `blocks`, it is a sum of a shared buffer, whose descriptor comes along the first time.
    Otherwise `payload` is reduced, and without one the ranks only meet.
    """

    description: bytes  # all ranks must give the same
    timeout: float
    blocks: int = 0
    buffer: int = 0
    operation: bytes = b"+"  # a key of hostagent.collectives.small.OPERATIONS
    dtype: bytes = b"u1"  # as numpy writes it
    payload: bytes = b""

    def pack(self) -> bytes:
        head = _SUBMIT.pack(SUBMIT, *self[1:-1], len(self.description))
        return head + self.description + self.payload

    @staticmethod
    def unpack(message: bytes) -> Submit:
        _, timeout, blocks, buffer, operation, dtype, length = _SUBMIT.unpack_from(message)
        end = _SUBMIT.size + length
        return Submit(
            message[_SUBMIT.size : end], timeout, blocks, buffer, operation, dtype, message[end:]
        )


_LOSSES = struct.Struct("<cdI")
_MOST_STEPS = 2**32 - 1


class Losses(NamedTuple):
    """The mean of some steps' losses. One that is not finite counts only where none is."""

    mean: float = math.nan
    steps: int = 0

    def merged(self, other: Losses) -> Losses:
        if not other.steps:
            return self
        steps = self.steps + other.steps
        if not math.isfinite(self.mean):
            mean = other.mean
        elif not math.isfinite(other.mean):
            mean = self.mean
        else:
            mean = self.mean * (self.steps / steps) + other.mean * (other.steps / steps)
        return Losses(mean, min(steps, _MOST_STEPS))

    def pack(self, group: str) -> bytes:
        return _LOSSES.pack(LOSSES, *self) + group.encode()

    @staticmethod
    def unpack(message: bytes) -> tuple[str, Losses]:
        """The group and its losses. Raises ValueError."""
        if message[:1] != LOSSES or len(message) <= _LOSSES.size:
            raise ValueError("a report of losses is malformed")
        return message[_LOSSES.size :].decode(), Losses(*_LOSSES.unpack_from(message)[1:])


COUNT = struct.Struct("<cQ")  # PROGRESS: leading blocks with a result. FREE: a buffer.
# DONE and READY: the path, bytes sent to switches and to peers, and packets resent. In DONE the
# result of a payload follows. ALSO_DONE is DONE for a sum that had joined the one before it.
COUNTERS = struct.Struct("<cBQQQ")
