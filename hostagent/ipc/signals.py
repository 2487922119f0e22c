"""What a rank and its agent say about gossip, on a connection for each model."""

from __future__ import annotations

import enum
import struct
from typing import NamedTuple

from pydantic import BaseModel, Field

from hostagent.ipc.messages import Name

_HEAD = struct.Struct("<BIQ")


class Attach(BaseModel, frozen=True):
    """The body of `messages.GOSSIP`. The descriptor of the rank's copy comes along."""

    group: Name
    rank: int = Field(ge=0)
    model: int = Field(ge=0, lt=1 << 24)  # its number among the group's
    timeout: float = Field(gt=0)
    longest_wait: float = Field(gt=0)  # of the leaders, for a return to the switch


class Word(enum.IntEnum):
    # From the rank. The first three are answered with OK.
    PATH = 1  # the job gossips (number 1) or sums (0) from now on; the answer's text says why
    BEGIN = 2  # its copy holds `number` values. Each BEGIN opens a new phase.
    PAUSE = 3  # start no more exchanges; answered when none is under way
    EXCHANGE = 4  # it wants an exchange
    ARRIVED = 5  # it waits at step `number`
    FINISHED = 6  # it takes no more steps
    # From the agent.
    OK = 7
    PROPOSE = 8  # wait at step `number`
    COMMIT = 9  # all have arrived there
    ABORT = 10  # go on gossiping; with a text, that is for the log
    ENDED = 11  # the group has, and the text says why


class Signal(NamedTuple):
    word: Word
    phase: int = 0  # of gossip; what is left over from an earlier one is ignored
    number: int = 0
    text: str = ""

    def pack(self) -> bytes:
        return _HEAD.pack(*self[:3]) + self.text.encode()

    @staticmethod
    def unpack(message: bytes) -> Signal:
        """Raises ValueError."""
        if len(message) < _HEAD.size:
            raise ValueError("a message about gossip is malformed")
        word, phase, number = _HEAD.unpack_from(message)
        return Signal(Word(word), phase, number, message[_HEAD.size :].decode())
