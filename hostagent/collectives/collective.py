"""One collective, as the agent's Python sees it, and what the hosts say to each other about it."""

from __future__ import annotations

import abc
import enum
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hostagent.engine._native import ffi, lib
from hostagent.group.detector import FailureDetector
from hostagent.group.layout import Layout
from hostagent.group.requests import RequestQueue
from hostagent.transport.connection import Bytes, Tag
from hostagent.transport.mesh import Kind

_HEAD = struct.Struct("!QBHH")


class Fault(enum.IntEnum):
    """Why a host gives a plan up."""

    NONE = 0
    REVOKED = 1  # the controller has replaced it
    BROKEN = 2  # it returns nothing, or something wrong, or is used up


class Objection(NamedTuple):
    version: int = 0  # of the plan
    fault: Fault = Fault.NONE
    text: str = ""


class Statement(NamedTuple):
    """What a host says to the others about a collective."""

    description: bytes
    version: int  # of a plan: the one on offer, or the one given up; otherwise 0
    fault: Fault = Fault.NONE  # for which it is given up
    text: str = ""  # the same, for people
    body: bytes = b""

    @property
    def objection(self) -> Objection:
        return Objection(self.version, self.fault, self.text)

    def pack(self) -> bytes:
        text = self.text.encode()
        head = _HEAD.pack(self.version, self.fault, len(self.description), len(text))
        return head + self.description + text + self.body

    @staticmethod
    def unpack(message: Bytes) -> Statement:
        version, fault, described, explained = _HEAD.unpack_from(message.data)
        rest, end = message[_HEAD.size :].tobytes(), described + explained
        text = rest[described:end].decode()
        return Statement(rest[:described], version, Fault(fault), text, rest[end:])


def compare(layout: Layout, statements: Mapping[int, Statement]) -> list[Statement]:
    """Put the statements in the order of their hosts, if they are about the same collective."""
    ordered = sorted(statements.items())
    layout.require_agreement((layout.ranks[host], said.description) for host, said in ordered)
    return [said for _, said in ordered]


@dataclass(frozen=True)
class Group:
    """The parts of a process group that its collectives need."""

    layout: Layout
    requests: RequestQueue
    detector: FailureDetector


class Collective(abc.ABC):
    """A view of a `struct collective`. A subclass for each kind says what the hosts do themselves.

    The request never changes. What does is in the attempt, which `retry` replaces.
    """

    splits = False
    """Whether it is quickest when divided as the plan's share says."""

    def __init__(self, group: Group, native: Any) -> None:
        self._group, self._layout, self._mesh = group, group.layout, group.detector.mesh
        self._native, self._attempt = native, ffi.addressof(native, "attempt")
        request = native.request
        self.number: int = native.number
        self.description = bytes(ffi.buffer(request.description)[: request.described])

    @property
    def blocks(self) -> int:
        """How many this attempt is to sum."""
        return int(self._attempt.count)

    def tag(self, kind: Kind) -> Tag:
        """For messages about this attempt."""
        return Tag(kind, self.number, self._attempt.number)

    def retry(self) -> None:
        """Start another attempt, at what the last has left."""
        attempt = self._attempt
        lib.collective_retry(self._native, attempt.number + 1, attempt.blocks.start, attempt.count)

    def divide(self, share: float, least: int) -> Callable[[], None] | None:
        """Leave the attempt that share of its blocks, or `least`. Return what sums the others."""
        return None

    def offer(self) -> bytes:
        """The body of the statement that opens it on the peer path."""
        return b""

    @abc.abstractmethod
    def finish_on_peers(self, statements: Sequence[Statement]) -> None:
        """Do what is left without a switch, given every host's statement."""

    @abc.abstractmethod
    def holdings(self) -> bytes:
        """The body of a statement in a failover: what this host has so far."""

    @abc.abstractmethod
    def send_result(self, host: int, holdings: Bytes) -> None:
        """Give a host what it lacks of the finished result. Called on a reading thread."""

    @abc.abstractmethod
    def receive_result(self, host: int) -> None:
        """The other end of `send_result`."""

    def pool(self, statements: Sequence[Statement]) -> bool:
        """No host has finished: share what each has. Return whether a switch could help further."""
        return True
