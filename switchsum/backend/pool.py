"""A rank's shared buffers. They are used again, because mapping new pages costs more than a sum."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable

import torch

from hostagent.buffer import Buffer

IDLE_SECONDS = 5.0  # after which a buffer's memory is given back
_SLACK_BLOCKS = 4096


class Staging:
    """A shared buffer as the rank sees it."""

    def __init__(self, number: int, blocks: int) -> None:
        self.number, self.blocks = number, blocks
        self.descriptor: int | None = Buffer.allocate(blocks)  # until the agent has it
        self.buffer = Buffer(self.descriptor)
        self.values = torch.from_numpy(self.buffer.blocks.reshape(-1))
        self.used = time.monotonic()
        self._pinned = False

    def pin(self) -> None:
        """Let a GPU copy straight to and from it."""
        if not self._pinned:
            runtime, size = torch.cuda.cudart(), self.values.nbytes  # type: ignore[no-untyped-call]
            torch.cuda.check_error(runtime.cudaHostRegister(self.values.data_ptr(), size, 1))
            self._pinned = True

    def handed_over(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None

    def release(self) -> None:
        self.handed_over()
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self.values.data_ptr())  # type: ignore[no-untyped-call]


class Pool:
    def __init__(self, dropped: Callable[[int], None]) -> None:
        """`dropped` tells the agent that a buffer will not come again."""
        self._dropped = dropped
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._free: list[Staging] = []
        # The last result: the agent may have to pass it to a host that missed it. The end of the
        # next collective shows that none did.
        self._kept: Staging | None = None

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
        return Staging(next(self._numbers), blocks)

    def collective_ended(self, staging: Staging | None) -> None:
        if staging is None and self._kept is None:
            return
        with self._lock:
            if self._kept is not None:
                self._free.append(self._kept)
            if staging is not None:
                staging.used = time.monotonic()
            self._kept = staging

    def expire(self, age: float = IDLE_SECONDS) -> bool:
        """Drop the buffers that have not been used lately. Return whether any are left."""
        before = time.monotonic() - age
        with self._lock:
            if self._kept is not None and self._kept.used <= before:
                self._free.append(self._kept)  # the agent's own mapping outlives this one
                self._kept = None
            self._drop([staging for staging in self._free if staging.used <= before])
            return bool(self._free or self._kept)

    def _drop(self, stagings: list[Staging]) -> None:
        for staging in stagings:
            self._free.remove(staging)
            self._dropped(staging.number)
            staging.release()
