"""Shared memory that carries one rank's tensor to its agent, and the sum back."""

from __future__ import annotations

import math
import mmap
import struct

import numpy as np

from hostagent.engine.library import lib
from hostagent.ipc import shared
from p4src.protocol import BLOCK_BYTES

_HEADER_BYTES = mmap.PAGESIZE


def block_values(precision: int) -> int:
    """How many lanes of that many bits a block has."""
    return 8 * BLOCK_BYTES // precision


class Buffer:
    """A page of facts about the blocks, their values as float32, and each one's largest."""

    def __init__(self, descriptor: int, precision: int = 32) -> None:
        memory, size = shared.attach(descriptor), block_values(precision)
        count = (len(memory) - _HEADER_BYTES) // (4 * size + 4)
        self.lanes = 32 // precision  # in a word
        self.filled = np.frombuffer(memory, np.uint64, 1)  # how many blocks, so far
        self.sparse = np.frombuffer(
            memory, np.bool_, 1, 8
        )  # many are zero; set before any is filled
        self.blocks = np.frombuffer(memory, np.float32, count * size, _HEADER_BYTES)
        self.blocks = self.blocks.reshape(count, size)
        self.largest = np.frombuffer(memory, np.uint32, count, _HEADER_BYTES + self.blocks.nbytes)
        self.addresses = tuple(a.ctypes.data for a in (self.blocks, self.largest, self.filled))

    def fill(self, first: int, source: int, count: int, ceiling: float = math.inf) -> None:
        """Write `count` float32 values from address `source`, from block `first` on.

        The agent may start on each block as soon as it is there. The last is padded with zeros.
        One with a magnitude of `ceiling` or more is summed exactly, between the hosts.
        """
        if count > self.blocks[first:].size:
            raise ValueError("the values do not fit the buffer")
        (bits,) = struct.unpack("I", struct.pack("f", ceiling))
        lib.buffer_fill(*self.addresses, first, source, count, self.lanes, bits)

    @staticmethod
    def allocate(blocks: int, precision: int = 32) -> int:
        """Return a descriptor of new memory for that many blocks."""
        return shared.allocate(_HEADER_BYTES + blocks * (4 * block_values(precision) + 4))
