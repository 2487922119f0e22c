"""One host's side of an all-reduce in lanes: its ranks' buffers, and which blocks are summed."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hostagent.engine.library import CTensor, lib
from hostagent.ipc.buffer import Buffer

Blocks = NDArray[np.uint32]  # block numbers: contiguous in memory, and increasing
Exponents = NDArray[np.uint16]
Bytes = NDArray[np.uint8]

REDO = 0xFFFF  # the exponent of a block that lanes cannot carry


@dataclass(frozen=True)
class Part:
    """One all-reduce's memory."""

    description: bytes
    count: int
    buffers: Sequence[Buffer]  # one for each local rank


class Tensor:
    """The blocks of one part, or of several in a row.

    Results replace inputs block by block; a block that is not `done` still has its input.
    """

    def __init__(
        self, parts: Sequence[Part], world: int, ranks: Sequence[int], average: bool
    ) -> None:
        """`ranks` are the local ones."""
        self.parts, self._world, self._ranks = parts, world, ranks
        self._numbers, lanes = np.array(ranks, np.uint32), parts[0].buffers[0].lanes
        self.block_values = parts[0].buffers[0].blocks.shape[1]
        *self.starts, self.count = itertools.accumulate((p.count for p in parts), initial=0)
        self.divisor = world if average else 1
        self._flags = bytearray(self.count)
        self.done = np.frombuffer(self._flags, np.bool_)
        self._prefix = 0

        local, done = len(parts[0].buffers), self.done.ctypes.data
        addresses = [[buffer.addresses for buffer in part.buffers] for part in parts]
        self._pointers = np.array(addresses, np.uintp).swapaxes(1, 2).copy()
        pointers, (part_step, step, _) = self._pointers.ctypes.data, self._pointers.strides
        shared = local, world, self.divisor, lanes, self._numbers.ctypes.data
        self._c = (CTensor * len(parts))()
        for index, (part, start) in enumerate(zip(parts, self.starts, strict=True)):
            rows = (pointers + index * part_step + row * step for row in range(3))
            more = index + 1 < len(parts)
            self._c[index] = CTensor(*rows, done + start, part.count, more, *shared)
        self.handle = ctypes.addressof(self._c)

    def with_parts(self, parts: Sequence[Part]) -> Tensor:
        """The same sum over other parts, of which nothing is done."""
        return Tensor(parts, self._world, self._ranks, self.divisor > 1)

    def filled(self) -> int:
        """How many leading blocks every local rank has written."""
        return int(lib.tensor_filled(self.handle))

    def sparse(self) -> bool:
        """Whether enough blocks may be zero to look for those that are on every rank."""
        return any(all(buffer.sparse[0] for buffer in part.buffers) for part in self.parts)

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
        return np.stack([self.results(blocks, rank) for rank in range(len(self.parts[0].buffers))])

    def results(self, blocks: Blocks, rank: int = 0) -> NDArray[np.float32]:
        return np.concatenate([p.buffers[rank].blocks[own] for p, own, _ in self._split(blocks)])

    def store(self, blocks: Blocks, results: Bytes) -> None:
        """Take results that another host worked out."""
        values = results.view(np.float32).reshape(len(blocks), self.block_values)
        for part, own, where in self._split(blocks):
            for buffer in part.buffers:
                buffer.blocks[own] = values[where]
        self.done[blocks] = True

    def _split(self, blocks: Blocks) -> Iterator[tuple[Part, Blocks, slice]]:
        """For each part: its own numbers for those of `blocks` that it has, and where they are."""
        cuts = itertools.pairwise(np.searchsorted(blocks, [*self.starts, self.count]))
        for part, start, (first, end) in zip(self.parts, self.starts, cuts, strict=True):
            yield part, blocks[first:end] - np.uint32(start), slice(first, end)
