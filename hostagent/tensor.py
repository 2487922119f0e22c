"""One host's side of a float32 all-reduce: its ranks' buffers, and which blocks are summed."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hostagent.buffer import Buffer
from hostagent.library import CTensor, lib

Blocks = NDArray[np.uint32]  # block numbers: contiguous in memory, and increasing
Exponents = NDArray[np.uint16]
Bytes = NDArray[np.uint8]

REDO = 0xFFFF  # the exponent of a block that lanes cannot carry


class Tensor:
    """Results replace inputs block by block; a block that is not `done` still has its input."""

    def __init__(self, buffers: Sequence[Buffer], count: int, world: int, average: bool) -> None:
        self.count = count
        self.divisor = world if average else 1
        self._flags = bytearray(count)
        self.done = np.frombuffer(self._flags, np.bool_)
        self.buffers = buffers
        self._prefix = 0
        self._pointers = np.array([buffer.addresses for buffer in buffers], np.uintp).T.copy()
        first, step = self._pointers.ctypes.data, self._pointers.strides[0]
        rows = first, first + step, first + 2 * step
        self._c = CTensor(*rows, self.done.ctypes.data, len(buffers), world, self.divisor)
        self.handle = ctypes.addressof(self._c)

    def filled(self) -> int:
        """How many leading blocks every local rank has written."""
        return int(lib.tensor_filled(self.handle))

    def finished(self) -> int:
        """How many leading blocks hold their result."""
        first = self._flags.find(0, self._prefix)
        self._prefix = first if first >= 0 else self.count
        return self._prefix

    def exponents(self, blocks: Blocks) -> Exponents:
        exponents = np.empty(len(blocks), np.uint16)
        lib.tensor_exponents(self.handle, blocks.ctypes.data, len(blocks), exponents.ctypes.data)
        return exponents

    def add(self, blocks: Blocks, exponents: Exponents, lanes: Bytes) -> None:
        """Add this host's values to `lanes`."""
        lib.tensor_add(
            self.handle, blocks.ctypes.data, len(blocks), exponents.ctypes.data, lanes.ctypes.data
        )

    def decode(self, blocks: Blocks, exponents: Exponents, lanes: Bytes) -> None:
        """Take the result from lanes that hold every rank's values."""
        lib.tensor_decode(
            self.handle, blocks.ctypes.data, len(blocks), exponents.ctypes.data, lanes.ctypes.data
        )

    def inputs(self, blocks: Blocks) -> NDArray[np.float32]:
        """The blocks of each local rank."""
        return np.stack([buffer.blocks[blocks] for buffer in self.buffers])

    def results(self, blocks: Blocks) -> NDArray[np.float32]:
        return self.buffers[0].blocks[blocks]

    def store(self, blocks: Blocks, results: Bytes) -> None:
        """Take results that another host worked out."""
        for buffer in self.buffers:
            buffer.blocks[blocks] = results.view(np.float32).reshape(-1, buffer.blocks.shape[1])
        self.done[blocks] = True
