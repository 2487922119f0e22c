"""A rank's shared buffers. They are used again, because mapping new pages costs more than a sum."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable

import torch

from hostagent.ipc.buffer import Buffer

IDLE_SECONDS = 5.0  # after which a buffer's memory is given back
_SLACK_BLOCKS = 4096


class Staging:
    """A shared buffer as the rank sees it."""

    def __init__(self, number: int, blocks: int, precision: int) -> None:
        self.number, self.blocks = number, blocks
        self.descriptor: int | None = Buffer.allocate(blocks, precision)  # until the agent has it
        self.buffer = Buffer(self.descriptor, precision)
        self.values = torch.from_numpy(self.buffer.blocks.reshape(-1))
        self.used = time.monotonic()
        self._pinned = False

    def pin(self) -> None:
        """Let a GPU copy straight to and from it."""
        if not self._pinned:
            runtime, size = torch.cuda.cudart(), self.values.nbytes
            torch.cuda.check_error(runtime.cudaHostRegister(self.values.data_ptr(), size, 1))
            self._pinned = True

    def handed_over(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None

    def release(self) -> None:
        self.handed_over()
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self.values.data_ptr())


class Pool:
    def __init__(self, dropped: Callable[[int], None], precision: int) -> None:
        """`dropped` tells the agent that a buffer will not come again."""
        self._dropped, self.precision = dropped, precision
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._free: list[Staging] = []
        # The last results: the agent may have to pass them to a host that missed them. The end of
        # a later collective shows that none did.
        self._kept: list[Staging] = []

    def take(self, blocks: int) -> Staging:
        with self._lock:
            fitting = [s for s in self._free if blocks <= s.blocks <= 2 * blocks + _SLACK_BLOCKS]
            if fitting:
                staging = min(fitting, key=lambda s: s.blocks)
                self._free.remove(staging)
                return staging
            # Sizes that keep growing must not pile up.
            outgrown = [s for s in self._free if s.blocks < blocks]
            self._drop(sorted(outgrown, key=lambda s: s.blocks)[-1:])
        self.expire()
        return Staging(next(self._numbers), blocks, self.precision)

    def collective_ended(self, staging: Staging | None, joined: bool = False) -> None:
        """`joined`: it was summed as a part of the collective before it."""
        if staging is None and not self._kept:
            return
        with self._lock:
            if not joined:
                self._free += self._kept
                self._kept = []
            if staging is not None:
                staging.used = time.monotonic()
                self._kept.append(staging)

    def expire(self, age: float = IDLE_SECONDS) -> bool:
        """Drop the buffers that have not been used lately. Return whether any are left."""
        before = time.monotonic() - age
        with self._lock:
            # The agent's own mapping of a kept result outlives this one.
            self._free += [staging for staging in self._kept if staging.used <= before]
            self._kept = [staging for staging in self._kept if staging.used > before]
            self._drop([staging for staging in self._free if staging.used <= before])
            return bool(self._free or self._kept)

    def _drop(self, stagings: list[Staging]) -> None:
        for staging in stagings:
            self._free.remove(staging)
            self._dropped(staging.number)
            staging.release()
