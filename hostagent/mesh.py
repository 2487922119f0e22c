"""Tagged messages between a group's agents, over one TCP connection for each pair."""

from __future__ import annotations

import contextlib
import enum
import queue
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hostagent.tensor import Bytes

Body = bytes | NDArray[Any]

MOST_BYTES = 256 << 20
_HEADER = struct.Struct("!BQII")  # the tag, and the body's length
_READ_BYTES = 64 << 10  # a sign of life at least this often, also on a slow link
_CHECK_SECONDS = 0.1


class Kind(enum.IntEnum):
    BEAT = 1
    END = 2
    OPEN = 3
    RESCUE = 4
    FETCH = 5
    COPY = 6
    REST = 7  # the peer sum of whatever is left
    SHARE = 8  # the peer sum of the part that no switch has room for


class Tag(NamedTuple):
    kind: int
    collective: int
    attempt: int = 0


class _Connection:
    def __init__(self, stream: socket.socket) -> None:
        self.stream = stream
        self.lock = threading.Lock()
        self.heard = time.monotonic()

    def read(self, view: memoryview) -> None:
        while view:
            size = self.stream.recv_into(view[:_READ_BYTES], 0, socket.MSG_WAITALL)
            if not size:
                raise EOFError
            self.heard = time.monotonic()
            view = view[size:]

    def write(self, tag: Tag, body: Body) -> int:
        """Call with the lock. A failure is for the reading thread to report."""
        data = memoryview(body if isinstance(body, bytes) else body.reshape(-1).view(np.uint8).data)
        header = _HEADER.pack(*tag, len(data))
        with contextlib.suppress(OSError):
            sent = self.stream.sendmsg([header, data], (), socket.MSG_NOSIGNAL)
            for rest in header[sent:], data[max(sent - len(header), 0) :]:
                if rest:
                    self.stream.sendall(rest, socket.MSG_NOSIGNAL)
        return len(header) + len(data)


class Mesh:
    """Messages from one host with one tag stay in order.

    A thread for each host always reads, so two hosts that send to each other never block for good.
    """

    def __init__(self, streams: dict[int, socket.socket], check: Callable[[], None]) -> None:
        """`check` raises when waiting has become pointless."""
        self._connections = {host: _Connection(stream) for host, stream in streams.items()}
        self._check = check
        self._mail: dict[tuple[int, Tag], queue.SimpleQueue[Bytes]] = {}
        self._readers: list[threading.Thread] = []
        self._counting = threading.Lock()
        self.sent = 0
        # Called on the reading thread. A message that one returns True for is not delivered.
        self.handlers: dict[int, Callable[[int, Tag, Bytes], bool]] = {}

    def start(self, lost: Callable[[int], None]) -> None:
        for host in self._connections:
            reader = threading.Thread(target=self._read, args=(host, lost), daemon=True)
            reader.start()
            self._readers.append(reader)

    def send(self, host: int, tag: Tag, body: Body = b"") -> None:
        connection = self._connections[host]
        with connection.lock:
            size = connection.write(tag, body)
        with self._counting:
            self.sent += size

    def offer(self, host: int, tag: Tag, body: bytes) -> bool:
        """Send a short message unless that would mean waiting. Return whether it was sent."""
        connection = self._connections[host]
        if not connection.lock.acquire(blocking=False):
            return False
        try:
            writable = select.poll()
            writable.register(connection.stream, select.POLLOUT)
            return bool(writable.poll(0) and connection.write(tag, body))
        finally:
            connection.lock.release()

    def receive(self, host: int, tag: Tag) -> Bytes:
        box = self._box(host, tag)
        while True:
            self._check()
            with contextlib.suppress(queue.Empty):
                return box.get(timeout=_CHECK_SECONDS)

    def exchange(self, tag: Tag, body: Body) -> dict[int, Bytes]:
        """Send `body` to every other host, and return what each of them sent."""
        for host in self._connections:
            self.send(host, tag, body)
        return {host: self.receive(host, tag) for host in self._connections}

    def forget(self, before: int) -> None:
        """Drop the mailboxes of earlier collectives."""
        for key in [key for key in list(self._mail) if key[1].collective < before]:
            del self._mail[key]

    def heard(self, host: int) -> float:
        return self._connections[host].heard

    def cut(self, host: int) -> None:
        """Stop talking to a host. Threads that read from it or write to it return."""
        with contextlib.suppress(OSError):
            self._connections[host].stream.shutdown(socket.SHUT_RDWR)

    def close(self, patience: float) -> None:
        """Wait a while for the others to close too: a reset would destroy their unread messages."""
        deadline = time.monotonic() + patience
        for connection in self._connections.values():
            with contextlib.suppress(OSError):
                connection.stream.shutdown(socket.SHUT_WR)
        for reader in self._readers:
            reader.join(max(deadline - time.monotonic(), 0))
        for host in self._connections:
            self.cut(host)
        for reader in self._readers:
            reader.join()
        for connection in self._connections.values():
            connection.stream.close()
        self._mail.clear()
        self.handlers.clear()

    def _box(self, host: int, tag: Tag) -> queue.SimpleQueue[Bytes]:
        return self._mail.setdefault((host, tag), queue.SimpleQueue())

    def _read(self, host: int, lost: Callable[[int], None]) -> None:
        connection, header = self._connections[host], bytearray(_HEADER.size)
        try:
            with contextlib.suppress(OSError, EOFError):
                while True:
                    connection.read(memoryview(header))
                    kind, collective, attempt, length = _HEADER.unpack(header)
                    if length > MOST_BYTES:
                        return
                    tag, body = Tag(kind, collective, attempt), np.empty(length, np.uint8)
                    connection.read(body.data)
                    handler = self.handlers.get(kind)
                    if handler is None or not handler(host, tag, body):
                        self._box(host, tag).put(body)
        finally:
            self.cut(host)
            lost(host)
