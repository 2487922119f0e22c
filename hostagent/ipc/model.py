"""One rank's copy of a model, in memory that the rank and its agent both write."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import weakref
from collections.abc import Iterator
from ctypes import c_double, c_int64

import numpy as np

from hostagent.ipc import shared


class SharedStatus(ctypes.Structure):
    """Counters that the rank and its agent read without a message. One side writes each."""

    _fields_ = (
        # From the rank.
        ("step", c_int64),
        ("stepped_at", c_double),  # when that step began, on the monotonic clock
        ("step_seconds", c_double),  # 0 until it is known
        # From the agent.
        ("heartbeat", c_int64),  # goes up for as long as the agent runs
        ("leased", c_int64),  # whether this host could sum on the switches
        ("exchanges", c_int64),  # that have ended; `sent` already includes their bytes
        ("partner", c_int64),  # the rank that this one last called or invited
        ("distance", c_double),  # between the two copies of the last exchange
        ("sent", c_int64),  # bytes of gossip, from all of this host's ranks
    )


class Copy:
    """A page that holds `status`, then the model's `values` as float32."""

    def __init__(self, descriptor: int) -> None:
        self._memory = shared.attach(descriptor)
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self.status = SharedStatus.from_buffer(self._memory)
        self.values = np.frombuffer(self._memory, np.float32, offset=mmap.PAGESIZE)

    @staticmethod
    def allocate(values: int) -> int:
        """Return a descriptor of new memory. It takes no room until it is written."""
        return shared.allocate(mmap.PAGESIZE + 4 * values)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep the other process off the values. The kernel frees the lock of one that dies."""
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def discard(self) -> None:
        """Give the values' memory back."""
        self._memory.madvise(mmap.MADV_REMOVE, mmap.PAGESIZE)
