"""Shared memory that carries one rank's tensor to its agent, and the sum back."""

from __future__ import annotations

import fcntl
import mmap
import os

import numpy as np

from p4src.protocol import BLOCK_BYTES

BLOCK_VALUES = BLOCK_BYTES // 4
_HEADER_BYTES = mmap.PAGESIZE


def block_count(values: int) -> int:
    return -(-values // BLOCK_VALUES)


class Buffer:
    """A page that holds the count of filled blocks, then the blocks.

    The memory has no name, so it goes away with the last process that maps it.
    """

    def __init__(self, descriptor: int) -> None:
        # A file that can shrink would let a rank kill the agent with SIGBUS.
        if not fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise ValueError("the shared memory is not sealed against shrinking")
        memory = mmap.mmap(descriptor, 0)
        memory.madvise(mmap.MADV_DONTFORK)  # or DataLoader workers would keep it alive
        self.filled = np.frombuffer(memory, np.uint64, count=1)
        self.blocks = np.frombuffer(memory, np.float32, offset=_HEADER_BYTES).reshape(
            -1, BLOCK_VALUES
        )

    @staticmethod
    def allocate(blocks: int) -> int:
        """Return a descriptor of new memory for that many blocks."""
        descriptor = os.memfd_create("switchsum", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, _HEADER_BYTES + blocks * BLOCK_BYTES)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        return descriptor
