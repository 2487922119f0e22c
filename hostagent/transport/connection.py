"""Ordered messages to one other agent, over whichever of the routes to it works.

The fabric's route crosses the very switch that may fail, so hosts that share a second network
keep a spare connection there. Messages are numbered. When the route changes, those that TCP has
not acknowledged are sent again on the new one, and the receiver drops what it already has.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import select
import socket
import struct
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hostagent import threads

Bytes = NDArray[np.uint8]

MOST_BYTES = 256 << 20
DETOUR_SECONDS = 1.0  # by which a route must lag behind another in being heard, to be left

_HEADER = struct.Struct("!QBQII")  # the number (0: none), the tag, and the body's length
HEADER_BYTES = _HEADER.size
# A read returns what it has after this long, so that a long message on a slow link shows life.
_READ_TIMEOUT = struct.pack("ll", 0, 500_000)
_TRIM_BYTES = 64 << 10
_SO_MAX_PACING_RATE = 47


class Tag(NamedTuple):
    kind: int
    collective: int
    attempt: int = 0


_Message = tuple[bytes, memoryview]


class _Route:
    """One TCP connection. Writing never blocks, and needs its owner's lock."""

    def __init__(self, stream: socket.socket) -> None:
        self.stream = stream
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _READ_TIMEOUT)
        self.heard = time.monotonic()
        self.open = True
        self.backlog: deque[bytes | memoryview] = deque()
        self._unconfirmed: deque[tuple[int, _Message]] = deque()  # with the offsets of their ends
        self._queued = self._written = self._trimmed = 0

    def put(self, message: _Message, keep: bool = True) -> None:
        self.backlog.extend(part for part in message if part)
        self._queued += sum(map(len, message))
        if keep:
            self._unconfirmed.append((self._queued, message))

    def flush(self) -> None:
        try:
            while self.backlog:
                flags = socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT
                sent = self.stream.sendmsg(itertools.islice(self.backlog, 64), (), flags)
                self._written += sent
                while self.backlog and sent >= len(self.backlog[0]):
                    sent -= len(self.backlog.popleft())
                if sent:
                    self.backlog[0] = self.backlog[0][sent:]
        except BlockingIOError:
            pass
        except OSError:
            self.backlog.clear()  # the reading thread reports it
        if self._written > self._trimmed + _TRIM_BYTES:
            self._trim()

    def take_unconfirmed(self) -> list[_Message]:
        self._trim()
        taken, self._unconfirmed = self._unconfirmed, deque()
        return [message for _, message in taken]

    def read(self, view: memoryview) -> None:
        while view:
            try:
                size = self.stream.recv_into(view, 0, socket.MSG_WAITALL)
            except BlockingIOError:
                continue
            if not size:
                raise EOFError
            self.heard = time.monotonic()
            view = view[size:]

    def shutdown(self, how: int) -> None:
        with contextlib.suppress(OSError):
            self.stream.shutdown(how)

    def _trim(self) -> None:
        self._trimmed = self._written
        with contextlib.suppress(OSError, ValueError):
            flying = int.from_bytes(
                fcntl.ioctl(self.stream, termios.TIOCOUTQ, bytes(4)), sys.byteorder
            )
            while self._unconfirmed and self._unconfirmed[0][0] <= self._written - flying:
                self._unconfirmed.popleft()


class PeerConnection:
    """A thread for each route always reads, so two hosts that send to each other cannot jam."""

    def __init__(self, streams: Sequence[socket.socket]) -> None:
        """`streams` come in the order of preference."""
        self._routes = [_Route(stream) for stream in streams]
        self._route = self._routes[0]
        self._lock, self._delivering = threading.Lock(), threading.Lock()
        self._readers: list[threading.Thread] = []
        self._failed: threads.Failed | None = None
        self._numbered = self._delivered = 0
        self._early: dict[int, tuple[Tag, Bytes]] = {}

    @property
    def heard(self) -> float:
        return max(route.heard for route in self._routes)

    def start(
        self,
        deliver: Callable[[Tag, Bytes], None],
        lost: Callable[[], None],
        failed: threads.Failed,
    ) -> None:
        self._failed = failed
        for route in self._routes:
            read = functools.partial(self._read, route, deliver, lost)
            self._readers.append(threads.start("peer reader", read, failed))

    def send(self, tag: Tag, body: memoryview, wait: bool = True) -> None:
        """The body must not change afterwards. Without `wait`, `pulse` sends what does not fit."""
        with self._lock:
            self._numbered += 1
            header = _HEADER.pack(self._numbered, *tag, len(body))
            self._route.put((header, body), keep=len(self._routes) > 1)
            self._route.flush()
        if wait:
            self._drain()

    def pulse(self, tag: Tag, body: memoryview) -> None:
        """Send a message that may be lost on every route that is free, and choose the route."""
        with self._lock:
            for route in self._routes:
                if not route.backlog:
                    route.put((_HEADER.pack(0, *tag, len(body)), body), keep=False)
                route.flush()
            recent = self.heard - DETOUR_SECONDS
            best = next((r for r in self._routes if r.open and r.heard >= recent), self._route)
            if best is not self._route:
                for message in self._route.take_unconfirmed():
                    best.put(message)
                self._route = best
                threads.start("peer resender", self._drain, self._failed)

    def pace(self, rate: float | None) -> None:
        """Have the kernel send no more than so many bits a second, or lift that."""
        limit = struct.pack("L", int(rate / 8)) if rate else struct.pack("l", -1)
        with self._lock, contextlib.suppress(OSError):  # closed
            for route in self._routes:
                route.stream.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, limit)

    def cut(self) -> None:
        """Threads that read or write return."""
        for route in self._routes:
            route.shutdown(socket.SHUT_RDWR)

    def finish(self) -> None:
        for route in self._routes:
            route.shutdown(socket.SHUT_WR)

    def close(self, deadline: float) -> None:
        """Wait for the other end to close too: a reset would destroy what it has not read."""
        for reader in self._readers:
            reader.join(max(deadline - time.monotonic(), 0))
        self.cut()
        for reader in self._readers:
            reader.join()
        with self._lock:
            for route in self._routes:
                route.stream.close()

    def _drain(self) -> None:
        while (route := self._route).backlog and route.open:
            writable = select.poll()
            with contextlib.suppress(ValueError):  # closed meanwhile
                writable.register(route.stream, select.POLLOUT)
                writable.poll(100)
            with self._lock:
                route.flush()

    def _read(
        self, route: _Route, deliver: Callable[[Tag, Bytes], None], lost: Callable[[], None]
    ) -> None:
        header = bytearray(_HEADER.size)
        try:
            with contextlib.suppress(OSError, EOFError):
                while True:
                    route.read(memoryview(header))
                    number, kind, collective, attempt, length = _HEADER.unpack(header)
                    if length > MOST_BYTES:
                        return self.cut()
                    message = Tag(kind, collective, attempt), np.empty(length, np.uint8)
                    route.read(message[1].data)
                    if not number:
                        deliver(*message)
                        continue
                    with self._delivering:
                        if number > self._delivered:
                            self._early[number] = message
                        while self._delivered + 1 in self._early:
                            self._delivered += 1
                            deliver(*self._early.pop(self._delivered))
        except Exception as error:
            if self._failed is not None:
                self._failed(error)  # before the hang-up is taken for the peer's death
            self.cut()
            raise
        finally:
            route.open = False
            route.shutdown(socket.SHUT_RDWR)
            if not any(each.open for each in self._routes):
                lost()
