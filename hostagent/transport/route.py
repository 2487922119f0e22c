"""One TCP connection of the mesh, which never blocks."""

from __future__ import annotations

import asyncio
import itertools
import secrets
import socket
from collections import deque
from collections.abc import Callable, Iterator

from hostagent.transport.frames import Bytes, Decoder, Header

_AHEAD = memoryview(bytearray(16 << 10))  # for what follows a body; the loop's routes share it


class Route:
    """It belongs to the event loop. Its times are by `time.monotonic`."""

    def __init__(self, stream: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        stream.setblocking(False)
        self._stream, self._loop = stream, loop
        self._unsent: deque[memoryview] = deque()
        self._writable: Callable[[], None] | None = None
        self._blocked = False
        self.open = True
        self.backlog = 0  # bytes that the kernel has not taken yet
        self.decoder, self.salt = Decoder(), secrets.randbits(32)
        self.written = 0  # the last serial sent
        self.echoed = 0  # the last of those that the other end has read
        self.read = 0  # the last serial received
        self.asked: float | None = None  # since when an echo is due
        self.answered = 0.0  # when the last one came
        self.heard = 0.0  # when any byte last came
        self.avoided_until = 0.0  # for the damage that it does

    def start(self, readable: Callable[[], None], writable: Callable[[], None]) -> None:
        self._writable = writable
        self._loop.add_reader(self._stream.fileno(), readable)

    def receive(self) -> Iterator[tuple[Header, Bytes | None]] | None:
        """The frames that one read completes, or None if nothing has come. Raises EOFError."""
        gap = self.decoder.gap
        try:
            if size := self._stream.recvmsg_into((gap, _AHEAD))[0]:
                filled = min(size, len(gap))
                return self.decoder.feed(filled, bytes(_AHEAD[: size - filled]))
        except BlockingIOError:
            return None
        except OSError:
            pass
        raise EOFError

    def write(self, *parts: bytes | memoryview) -> None:
        self._unsent.extend(memoryview(part) for part in parts if part)
        self.backlog += sum(map(len, parts))
        if not self._blocked:
            self.flush()

    def flush(self) -> None:
        unsent = self._unsent
        try:
            while unsent:
                sent = self._stream.sendmsg(itertools.islice(unsent, 64), (), socket.MSG_NOSIGNAL)
                self.backlog -= sent
                while unsent and sent >= len(unsent[0]):
                    sent -= len(unsent.popleft())
                if sent:
                    unsent[0] = unsent[0][sent:]
        except BlockingIOError:
            pass
        except OSError:  # reading reports it
            unsent.clear()
            self.backlog = 0
        if unsent and not self._blocked and self._writable is not None:
            self._loop.add_writer(self._stream.fileno(), self._writable)
            self._blocked = True
        elif self._blocked and not unsent:
            self._loop.remove_writer(self._stream.fileno())
            self._blocked = False

    def close(self) -> None:
        if self.open:
            self._loop.remove_reader(self._stream.fileno())
            self._loop.remove_writer(self._stream.fileno())
            self._stream.close()
            self._unsent.clear()
            self.open, self._blocked, self._writable = False, False, None
