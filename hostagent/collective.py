"""One collective, as one host's agent holds it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from hostagent.tensor import Blocks, Tensor

_NO_BLOCKS: Blocks = np.empty(0, np.uint32)


@dataclass
class Collective:
    """Either a sum of a `tensor`, or a gathering of every rank's `payload` (perhaps empty)."""

    number: int
    description: bytes
    payload: bytes = b""  # the local ranks', one after the other
    tensor: Tensor | None = None
    progress: Callable[[], None] = lambda: None  # called when more blocks have their result

    attempt: int = 0  # goes up with every rescue
    blocks: Blocks = field(default_factory=lambda: _NO_BLOCKS)  # that this attempt is to sum
    gathered: bytes = b""  # all payloads, host by host

    def __post_init__(self) -> None:
        if self.tensor is not None:
            self.blocks = np.arange(self.tensor.count, dtype=np.uint32)
