"""Tagged messages between all the agents of a group."""

from __future__ import annotations

import contextlib
import enum
import functools
import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hostagent import threads
from hostagent.transport.connection import HEADER_BYTES, Bytes, PeerConnection, Tag

Body = bytes | NDArray[Any]
Streams = Mapping[int, Sequence[socket.socket]]  # for each other host, the best route first

_CHECK_SECONDS = 0.1


class Kind(enum.IntEnum):
    BEAT = 1
    END = 2
    OPEN = 3
    FAILOVER = 4
    FETCH = 5
    COPY = 6
    REST = 7  # the peer sum of whatever is left
    SHARE = 8  # the peer sum of the part that no switch has room for
    OFFER = 9  # a piece of a copy, to be averaged
    ANSWER = 10
    INVITE = 11
    PROGRESS = 12
    DECISION = 13


GOSSIP_KINDS = Kind.OFFER, Kind.ANSWER, Kind.INVITE, Kind.PROGRESS, Kind.DECISION


class Mesh:
    """Messages from one host with one tag stay in order."""

    def __init__(self, streams: Streams, check: Callable[[], None]) -> None:
        """`check` raises when waiting has become pointless."""
        self.peers = {host: PeerConnection(routes) for host, routes in streams.items()}
        self._check = check
        self._counting = threading.Lock()
        self.sent = self.gossiped = 0  # bytes, for collectives and for gossip
        self._mail: dict[tuple[int, Tag], queue.SimpleQueue[Bytes]] = {}
        # Called on a reading thread. A message that one returns True for is not delivered.
        self.handlers: dict[int, Callable[[int, Tag, Bytes], bool]] = {}

    def start(self, lost: Callable[[int], None], failed: threads.Failed) -> None:
        for host, peer in self.peers.items():
            peer.start(
                functools.partial(self._deliver, host), functools.partial(lost, host), failed
            )

    def send(self, host: int, tag: Tag, body: Body = b"") -> None:
        """The body must not change afterwards."""
        flat = body if isinstance(body, bytes) else body.reshape(-1).view(np.uint8).data
        with self._counting:
            self.sent += HEADER_BYTES + len(flat)
        self.peers[host].send(tag, memoryview(flat))

    def gossip(self, host: int, tag: Tag, body: Bytes, wait: bool) -> None:
        """The same for gossip, which is counted apart."""
        with self._counting:
            self.gossiped += HEADER_BYTES + len(body)
        self.peers[host].send(tag, body.data, wait)

    def receive(self, host: int, tag: Tag) -> Bytes:
        box = self._box(host, tag)
        while True:
            self._check()
            with contextlib.suppress(queue.Empty):
                return box.get(timeout=_CHECK_SECONDS)

    def exchange(self, tag: Tag, body: Body) -> dict[int, Bytes]:
        """Send `body` to every other host, and return what each of them sent."""
        for host in self.peers:
            self.send(host, tag, body)
        return {host: self.receive(host, tag) for host in self.peers}

    def forget(self, before: int) -> None:
        """Drop the mailboxes of earlier collectives."""
        for key in [key for key in list(self._mail) if key[1].collective < before]:
            del self._mail[key]

    def close(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        for peer in self.peers.values():
            peer.finish()
        for peer in self.peers.values():
            peer.close(deadline)
        self._mail.clear()
        self.handlers.clear()

    def _box(self, host: int, tag: Tag) -> queue.SimpleQueue[Bytes]:
        return self._mail.setdefault((host, tag), queue.SimpleQueue())

    def _deliver(self, host: int, tag: Tag, body: Bytes) -> None:
        handler = self.handlers.get(tag.kind)
        if handler is None or not handler(host, tag, body):
            self._box(host, tag).put(body)
