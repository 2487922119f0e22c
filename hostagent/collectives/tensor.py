"""One host's side of a sum in lanes, for the peer path and failover. It wraps `struct tensor`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hostagent.engine._native import ffi, lib
from hostagent.transport.connection import Bytes

Blocks = NDArray[np.uint32]  # block numbers: contiguous in memory, and increasing
Exponents = NDArray[np.uint16]
Values = NDArray[np.float32]

REDO: int = lib.EXPONENT_REDO  # the exponent of a block that lanes cannot carry

_BLOCKS, _EXPONENTS, _BYTES, _VALUES = map(
    ffi.typeof, ("uint32_t[]", "uint16_t[]", "uint8_t[]", "float[]")
)


def merge_exponents(into: Exponents, other: Bytes) -> None:
    """Make them serve the host that has asked for `other` too."""
    if other.nbytes != into.nbytes:
        raise ValueError(f"a peer sent {other.nbytes} bytes where {into.nbytes} were due")
    own, theirs = (ffi.from_buffer(_EXPONENTS, each) for each in (into, other))
    lib.exponents_merge(own, theirs, len(into))


class Tensor:
    """Results replace inputs block by block; a block that is not `done` still has its input."""

    def __init__(self, native: Any) -> None:
        self._native = native
        self.block_values: int = native.codec.block_values
        self.averages: bool = native.divisor > 1

    @property
    def done(self) -> NDArray[np.bool_]:
        """A view, which is good until other sums join this one."""
        return np.frombuffer(ffi.buffer(self._native.done, self._native.count), np.bool_)

    def exponents(self, blocks: Blocks) -> Exponents:
        exponents = np.empty(len(blocks), np.uint16)
        lib.tensor_exponents(*self._of(blocks), ffi.from_buffer(_EXPONENTS, exponents))
        return exponents

    def tally(self, blocks: Blocks, exponents: Exponents, round: int) -> Bytes:
        """This host's tallies for that round. Empty if the codec wants no more."""
        scales = ffi.from_buffer(_EXPONENTS, exponents)
        size = lib.tensor_tally_bytes(self._native, round, len(blocks), scales)
        if len(tallies := np.zeros(size, np.uint8)):
            lib.tensor_tally(*self._of(blocks), scales, round, ffi.from_buffer(_EXPONENTS, tallies))
        return tallies

    def keep_tallies(self, blocks: Blocks, exponents: Exponents, round: int, sums: Bytes) -> None:
        scales, tallies = (ffi.from_buffer(_EXPONENTS, each) for each in (exponents, sums))
        lib.tensor_keep_tallies(*self._of(blocks), scales, round, tallies)

    def wanted(self, blocks: Blocks) -> NDArray[np.bool_]:
        """Of a scatter: which of them a local rank wants."""
        native, wanted = self._native, np.zeros(self._native.count, np.bool_)
        for part in native.part[0 : native.parts]:
            for span in part.wanted[0 : native.local]:
                wanted[span.first : span.end] = True
        return wanted[blocks]

    def encode(self, blocks: Blocks, exponents: Exponents, lanes: Bytes, add: bool) -> None:
        """Write this host's values as `lanes`, or add them to those."""
        scales = ffi.from_buffer(_EXPONENTS, exponents)
        lib.tensor_encode(*self._of(blocks), scales, add, ffi.from_buffer(_BYTES, lanes))

    def decode(self, blocks: Blocks, exponents: Exponents, lanes: Bytes) -> None:
        """Take the result from lanes that hold every rank's values."""
        scales = ffi.from_buffer(_EXPONENTS, exponents)
        lib.tensor_decode(*self._of(blocks), scales, ffi.from_buffer(_BYTES, lanes))

    def inputs(self, blocks: Blocks) -> Values:
        """The blocks of each local rank."""
        return np.stack([self.results(blocks, index) for index in range(self._native.local)])

    def results(self, blocks: Blocks, index: int = 0) -> Values:
        values = np.empty((len(blocks), self.block_values), np.float32)
        lib.tensor_load(*self._of(blocks), index, ffi.from_buffer(_VALUES, values))
        return values

    def store(self, blocks: Blocks, results: Bytes) -> None:
        """Take results that another host worked out."""
        values = results.view(np.float32).reshape(len(blocks), self.block_values)
        lib.tensor_store(*self._of(blocks), ffi.from_buffer(_VALUES, values))

    def reduce(self, rows: Values) -> Bytes:
        """The result, from a row of exact values for each rank."""
        result = np.empty(rows[0].nbytes, np.uint8)
        operation = lib.OP_AVG if self.averages else lib.OP_SUM
        source, target = ffi.from_buffer(rows), ffi.from_buffer(result)
        lib.reduce_rows(source, len(rows), rows[0].size, lib.TYPE_FLOAT32, operation, target)
        return result

    def _of(self, blocks: Blocks) -> tuple[Any, Any, int]:
        return self._native, ffi.from_buffer(_BLOCKS, blocks), len(blocks)
