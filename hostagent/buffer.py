"""Shared memory that carries one rank's tensor to its agent, and the sum back."""

from __future__ import annotations

import mmap

import numpy as np

from hostagent import shared
from hostagent.library import lib
from p4src.protocol import BLOCK_BYTES

BLOCK_VALUES = BLOCK_BYTES // 4
_HEADER_BYTES = mmap.PAGESIZE
_BYTES_PER_BLOCK = BLOCK_BYTES + 4


def block_count(values: int) -> int:
    return -(-values // BLOCK_VALUES)


class Buffer:
    """A page with the count of filled blocks, the blocks, and each one's largest magnitude."""

    def __init__(self, descriptor: int) -> None:
        memory = shared.attach(descriptor)
        count = (len(memory) - _HEADER_BYTES) // _BYTES_PER_BLOCK
        self.filled = np.frombuffer(memory, np.uint64, 1)
        self.blocks = np.frombuffer(memory, np.float32, count * BLOCK_VALUES, _HEADER_BYTES)
        self.blocks = self.blocks.reshape(count, BLOCK_VALUES)
        self.largest = np.frombuffer(memory, np.uint32, count, _HEADER_BYTES + count * BLOCK_BYTES)
        self.addresses = tuple(a.ctypes.data for a in (self.blocks, self.largest, self.filled))

    def fill(self, first: int, source: int, count: int) -> None:
        """Write `count` float32 values from address `source`, from block `first` on.

        The agent may start on each block as soon as it is there. The last is padded with zeros.
        """
        if first + block_count(count) > len(self.blocks):
            raise ValueError("the values do not fit the buffer")
        lib.buffer_fill(*self.addresses, first, source, count)

    @staticmethod
    def allocate(blocks: int) -> int:
        """Return a descriptor of new memory for that many blocks."""
        return shared.allocate(_HEADER_BYTES + blocks * _BYTES_PER_BLOCK)
