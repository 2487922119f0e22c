"""The agent's end of its connection to one rank, for one process group."""

from __future__ import annotations

import array
import contextlib
import os
import select
import socket
import struct

from hostagent.collectives import small
from hostagent.ipc import address, messages
from hostagent.ipc.buffer import Buffer
from hostagent.ipc.messages import Submit
from hostagent.ipc.model import Copy

_DESCRIPTOR_SPACE = socket.CMSG_LEN(4)
_MOST_BUFFERS = 4096


class RankGone(Exception):
    """The rank is gone."""

    def __init__(self, said_goodbye: bool) -> None:
        self.said_goodbye = said_goodbye


class RankConnection:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._inbox = bytearray(messages.MESSAGE_BYTES)
        self.precision = 32
        self.buffers: dict[int, Buffer] = {}

    def fileno(self) -> int:
        return self._connection.fileno()

    def pid(self) -> int:
        return address.peer_pid(self._connection)

    def send(self, message: bytes, *, optional: bool = False) -> None:
        """An optional message is dropped if the rank is behind. Reading notices a dead rank."""
        with contextlib.suppress(OSError):
            flags = socket.MSG_NOSIGNAL | (socket.MSG_DONTWAIT if optional else 0)
            self._connection.send(message, flags)

    def receive_any(self) -> bytes:
        message, descriptors = self._read()
        for descriptor in descriptors:
            os.close(descriptor)
        return message

    def receive_opening(self) -> tuple[bytes, Copy | None]:
        """A connection's first message, and the copy of a model if one comes along."""
        message, descriptors = self._read()
        try:
            return message, Copy(descriptors[0]) if descriptors else None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def receive(self, kind: bytes, message: bytes | None = None) -> bytes:
        """The body of the next message, or of one already read, which must be of that kind."""
        message = message or self.receive_any()
        if message[:1] != kind:
            raise ValueError("a message came out of turn")
        return message[1:]

    def receive_submit(self) -> Submit | None:
        """Read one message. Raises ValueError for one that is malformed or beyond a limit."""
        message, descriptors = self._read()
        try:
            if message[:1] == messages.FREE:
                self.buffers.pop(messages.COUNT.unpack(message)[1], None)
                return None
            if message[:1] != messages.SUBMIT:
                raise ValueError("a message came out of turn")
            submit = Submit.unpack(message)
            if descriptors:
                self.buffers[submit.buffer] = Buffer(descriptors[0], self.precision)
        except (struct.error, OSError) as error:
            raise ValueError(f"a message is malformed: {error}") from None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._validate(submit)
        return submit

    def hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self._connection, select.POLLRDHUP)
        return bool(poll.poll(0))

    def stop_reading(self) -> None:
        """Wake a thread that waits for this rank."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._connection.close()
        self.buffers.clear()

    def _read(self) -> tuple[bytes, list[int]]:
        try:
            size, control, flags, _ = self._connection.recvmsg_into(
                [self._inbox], _DESCRIPTOR_SPACE
            )
        except OSError:
            raise RankGone(False) from None
        descriptors = list(array.array("i", control[0][2])) if control else []
        message = b"?" if flags & socket.MSG_TRUNC else bytes(memoryview(self._inbox)[:size])
        if message in (b"", messages.BYE):
            raise RankGone(bool(message))
        return message, descriptors

    def _validate(self, submit: Submit) -> None:
        if len(self.buffers) > _MOST_BUFFERS:
            raise ValueError(f"more than {_MOST_BUFFERS} tensors are in flight")
        if submit.blocks > messages.MOST_BLOCKS:
            raise ValueError("the tensor is larger than the limit of 64 GiB")
        buffer = self.buffers.get(submit.buffer)
        if submit.blocks and (buffer is None or len(buffer.blocks) < submit.blocks):
            raise ValueError("the tensor does not fit its shared memory")
        dtype = small.DTYPES.get(submit.dtype)
        if dtype is None or submit.operation not in small.OPERATIONS:
            raise ValueError("the type or the operation is unknown")
        # Half-precision values come widened to float32.
        if len(submit.payload) > 2 * messages.SMALL_BYTES or len(submit.payload) % dtype.itemsize:
            raise ValueError(f"a small tensor cannot have {len(submit.payload)} bytes")
