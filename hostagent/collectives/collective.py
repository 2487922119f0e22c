"""One collective, as one host's agent holds it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from hostagent.collectives.tensor import Blocks, Part, Tensor

_NO_BLOCKS: Blocks = np.empty(0, np.uint32)


@dataclass
class Collective:
    """Either a sum of a `tensor`, or a gathering of every rank's `payload` (perhaps empty).

    Sums that wait behind it on every host may join a sum, so that the link has no pause between.
    """

    number: int
    description: bytes
    payload: bytes = b""  # the local ranks', one after the other
    tensor: Tensor | None = None
    followers: Callable[[], Sequence[Part]] = list  # the sums that could join it on this host
    progress: Callable[[Tensor], None] = lambda _: None  # called when more blocks have a result
    wake_ranks: Callable[[], None] = lambda: None  # they may pause after their tensor's head

    attempt: int = 0  # goes up with every failover
    blocks: Blocks = field(default_factory=lambda: _NO_BLOCKS)  # that this attempt is to sum
    gathered: bytes = b""  # all payloads, host by host

    def take(self, tensor: Tensor) -> None:
        """Sum all of this tensor."""
        self.tensor, self.blocks = tensor, np.arange(tensor.count, dtype=np.uint32)

    def ask_for_input(self) -> None:
        """Have the ranks copy the rest of their tensors."""
        if self.tensor is not None and self.tensor.filled() < self.tensor.count:
            self.wake_ranks()

    def wait_for_input(self, blocks: Blocks, check: Callable[[], None]) -> None:
        """Ranks submit before they have copied everything, so that the copy overlaps sending."""
        assert self.tensor is not None
        if not len(blocks) or self.tensor.filled() > blocks[-1]:
            return
        self.wake_ranks()
        pause = 50e-6
        while self.tensor.filled() <= blocks[-1]:
            check()
            time.sleep(pause)
            pause = min(pause * 1.5, 0.01)
