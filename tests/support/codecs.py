"""A sum in lanes within one process, by the agent's own C and without a network."""

import itertools

import numpy as np

from hostagent.collectives.tensor import Tensor, merge_exponents
from hostagent.engine._native import ffi, lib
from hostagent.engine.codecs import CODECS


def _host(codec, values, rank, world, divisor):
    """One rank's tensor, and what has to outlive it."""
    count, blocks = len(values), lib.buffer_blocks(codec, len(values))
    native, memory = ffi.new("struct tensor *"), ffi.new("char[]", lib.buffer_bytes(codec, count))
    native.codec, native.world, native.divisor, native.count = codec, world, divisor, blocks
    native.local, native.parts, native.source = 1, 1, lib.EVERY_RANK
    native.ranks, native.done, native.tallies = kept = (
        ffi.new("uint32_t[]", [rank]),
        ffi.new("uint8_t[]", blocks),
        ffi.new("uint16_t[]", blocks * lib.TALLY_ROUNDS * lib.TALLIES),
    )
    native.part[0].end, native.part[0].buffers[0] = blocks, lib.buffer_at(memory, codec, count)
    source = ffi.from_buffer("float[]", np.ascontiguousarray(values, np.float32))
    lib.buffer_fill(native.part[0].buffers, 0, source, count, np.inf)
    return Tensor(native), blocks, memory, kept


def _add(parts, dtype):
    """As a switch does. A carry would show differently on different switches."""
    total = sum(part.view(dtype).astype(np.uint64) for part in parts)
    assert total.max(initial=0) <= np.iinfo(dtype).max
    return total.astype(dtype).view(np.uint8)


def sum_in_lanes(rows, precision, average=False):
    """The sum of the rows, one for each rank. A block that lanes cannot carry has the first's."""
    codec, world = CODECS[precision].native, len(rows)
    hosts = [_host(codec, row, n, world, world if average else 1) for n, row in enumerate(rows)]
    tensors, blocks = [host[0] for host in hosts], np.arange(hosts[0][1], dtype=np.uint32)
    exponents = np.zeros(len(blocks), np.uint16)
    for tensor in tensors:
        merge_exponents(exponents, tensor.exponents(blocks).view(np.uint8))
    for round in itertools.count():
        if not len(sums := _add([t.tally(blocks, exponents, round) for t in tensors], ">u2")):
            break
        for tensor in tensors:
            tensor.keep_tallies(blocks, exponents, round, sums)
    lanes = np.empty((world, len(blocks) * 1024), np.uint8)
    for tensor, own in zip(tensors, lanes, strict=True):
        tensor.encode(blocks, exponents, own, add=False)
    tensors[0].decode(blocks, exponents, _add(lanes, f">u{precision // 8}"))
    return tensors[0].results(blocks).reshape(-1)[: len(rows[0])]


def squared_error(result, rows):
    """Over the sum's squared norm."""
    exact = np.sum(rows, axis=0, dtype=np.float64)
    return float(np.square(result - exact).sum() / np.square(exact).sum())
