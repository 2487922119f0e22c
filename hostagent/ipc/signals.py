"""The messages about gossip between a rank and its agent, on a connection for each model."""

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
    model: int = Field(ge=0, lt=1 << 24)  # counts the models that the group has wrapped
    timeout: float = Field(gt=0)
    longest_wait: float = Field(gt=0)  # seconds that ranks may wait for others at a resync


class Word(enum.IntEnum):
    """The type of a `Signal`."""

    # From the rank. The first three are answered with OK.
    PATH = 1  # the job gossips (number 1) or sums (0) from now on; the answer's text says why
    BEGIN = 2  # its copy holds `number` values. Each BEGIN opens a new phase.
    PAUSE = 3  # start no more exchanges; answered when none is under way
    EXCHANGE = 4  # it wants an exchange
    ARRIVED = 5  # it waits at step `number`
    FINISHED = 6  # it takes no more steps
    # From the agent.
    OK = 7
    PROPOSE = 8  # resync at step `number`: wait there
    COMMIT = 9  # all ranks have arrived at that step
    ABORT = 10  # go on gossiping; the text, if any, is the reason to log
    ENDED = 11  # the group has ended; `number` is the messages.Cause, and the text explains it


class Signal(NamedTuple):
    word: Word
    phase: int = 0  # of gossip; a decision from an earlier phase is ignored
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
