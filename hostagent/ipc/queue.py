"""A rank's end of the queue that it shares with its agent. engine/native/client.h has the rules."""

from __future__ import annotations

import enum
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hostagent.engine._native import ffi, lib
from hostagent.ipc import memory_limit, shared
from hostagent.ipc.request import Codec, Request, pack

_CALL, _ADDRESS = ffi.typeof("struct call *"), ffi.typeof("void *")


class Outcome(enum.IntEnum):
    DONE = lib.OUTCOME_DONE
    PROGRESS = lib.OUTCOME_PROGRESS
    WAITING = lib.OUTCOME_WAITING
    STOPPED = lib.OUTCOME_STOPPED
    BUSY = lib.OUTCOME_BUSY
    TOO_MANY = lib.OUTCOME_TOO_MANY
    NO_MEMORY = lib.OUTCOME_NO_MEMORY


Places = tuple[int, int, int, int]
"""The addresses of the values and of the result, and the first and the end of the stretch of the
result that is wanted. Without addresses, a sum's values go by its `Buffer`."""


def in_place(address: int, values: int) -> Places:
    return address, address, 0, values


class Call:
    """One collective. It must stay alive, and so must its values, until it has ended."""

    __slots__ = ("native", "owner", "packed", "places", "request")

    def __init__(self, request: Request, places: Places = (0, 0, 0, 0)) -> None:
        self.request, self.packed, self.places = request, pack(request), places
        addresses = (ffi.cast(_ADDRESS, address) for address in places[:2])
        self.native = ffi.new(_CALL, (self.packed, *addresses, *places[2:]))
        self.owner: object = None  # of the values, while the call is under way


class Buffer:
    """The shared memory of a call that has reserved some."""

    def __init__(self, call: Call) -> None:
        self.safe_part: float = call.native.buffer.safe_part
        self._native, self.stretch = ffi.addressof(call.native, "buffer"), call.native.stretch
        self.address = _address(self.stretch.start)
        self._count = call.request.values
        self.block_values: int = self._native.block_values
        self.enough_zeros: int = lib.buffer_enough_zeros(self._native)
        memory = ffi.buffer(self._native.values, 4 * self._count)
        self.values: NDArray[np.float32] = np.frombuffer(memory, np.float32)

    def look_for_zeros(self, address: int, size: int) -> None:
        """In the tensor at that address, whose floats have `size` bytes."""
        lib.buffer_look_for_zeros(self._native, ffi.cast(_ADDRESS, address), self._count, size)

    def declare_zeros(self, blocks: int) -> None:
        self._native.header.sparse = blocks >= self.enough_zeros

    def publish(self, start: int, end: int, ceiling: float = math.inf) -> None:
        """Let the agent have those `values`, from a block's start on.

        A block with a magnitude of `ceiling` or more is summed exactly, between the hosts.
        """
        source = self._native.values + start
        lib.buffer_fill(self._native, start // self.block_values, source, end - start, ceiling)

    def hold(self, call: Call, release: Callable[[Any], None]) -> None:
        """Have `release(call.native)` run once nothing refers to this buffer any more."""
        self._hold = ffi.gc(call.native, release)


class Queue:
    """The functions that take a call's `native` return an `Outcome`'s value."""

    def __init__(self, codec: Codec) -> None:
        """Raises OSError."""
        self.totals = ffi.new("struct totals *")
        limit = ffi.new("struct memory_limit *")
        if found := memory_limit.tightest():
            limit.bytes, limit.statistics = found[0], bytes(found[1])[: len(limit.statistics) - 1]
        self.descriptor = shared.allocate(ffi.sizeof("struct queue"))
        if not (client := lib.client_new(self.descriptor, limit, codec.native, self.totals)):
            error = ffi.errno
            os.close(self.descriptor)
            raise OSError(error, os.strerror(error))
        self._client = client = ffi.gc(client, functools.partial(_free, self.totals))
        self._closed = False
        self.run: Callable[..., int] = functools.partial(lib.client_run, client)
        self.wait: Callable[[Any], int] = functools.partial(lib.client_wait, client)
        self.reserve: Callable[[Any], int] = functools.partial(lib.client_reserve, client)
        self.submit: Callable[[Any], int] = functools.partial(lib.client_submit, client)
        self.release: Callable[[Any], None] = functools.partial(lib.client_release, client)
        self.finish: Callable[[Any], None] = functools.partial(lib.client_finish, client)

    def next(self, idle: float) -> Any:
        """The `native` of the oldest background call; or a false value, as `client_next` says."""
        return lib.client_next(self._client, idle)

    def discard_idle(self, idle: float) -> None:
        """Give back the buffers that have not been used for that many seconds.

        Those whose `stretch` is marked as `pinned` stay.
        """
        while stretch := lib.client_take_idle(self._client, idle):
            lib.client_discard(self._client, stretch)

    def set_timeout(self, call: Call, seconds: float) -> None:
        lib.client_set_timeout(self._client, call.native, seconds)

    def pulses(self) -> int:
        return int(lib.client_pulses(self._client))

    def stop(self) -> None:
        lib.client_stop(self._client)

    def stopped(self) -> bool:
        """And no background call is left."""
        return bool(lib.client_stopped(self._client))

    def close(self) -> None:
        self._closed = True
        lib.client_close(self._client)

    def abandon(self) -> None:
        """In a forked child, which has the descriptor but not the memory. No call may follow."""
        ffi.gc(self._client, None)
        if not self._closed:
            self._closed = True
            os.close(self.descriptor)


def _address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def _free(totals: Any, client: Any) -> None:
    """`totals` has to outlive the client, which writes to it."""
    lib.client_free(client)
