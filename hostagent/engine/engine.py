"""The C packet engine, for one plan of one process group."""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import socket
import struct
import weakref
from collections.abc import Sequence

import numpy as np

from controlplane.api import controller_pb2 as pb
from hostagent.collectives.tensor import Blocks, Exponents, Tensor
from hostagent.engine.library import EngineStats, Meetings, lib
from p4src.protocol import BLOCK_BYTES

_SO_SNDBUFFORCE, _SO_RCVBUFFORCE, _UDP_GRO = 32, 33, 104
SOCKET_BYTES = 8 << 20
_STRIPE = 62  # cells of one tree in a row: a full batch of packets


def open_socket(address: str) -> socket.socket:
    """A UDP socket with batched reads, and buffers as large as this process may have."""
    udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    for forced, plain in (_SO_SNDBUFFORCE, socket.SO_SNDBUF), (_SO_RCVBUFFORCE, socket.SO_RCVBUF):
        try:
            udp.setsockopt(socket.SOL_SOCKET, forced, SOCKET_BYTES)
        except PermissionError:
            udp.setsockopt(socket.SOL_SOCKET, plain, SOCKET_BYTES)
    with contextlib.suppress(OSError):  # Linux before 5.0 reads one datagram a call
        udp.setsockopt(socket.IPPROTO_UDP, _UDP_GRO, 1)
    udp.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 50_000))
    try:
        udp.bind((address, 0))
    except OSError:
        udp.close()
        raise
    return udp


def _interleave(trees: Sequence[pb.Tree]) -> list[int]:
    """The tree of each cell: stripes of all trees, spread evenly, so that all carry at once."""
    stripes = []
    for index, tree in enumerate(trees):
        cells = tree.positions * tree.words * 4 // BLOCK_BYTES
        for start in range(0, cells, _STRIPE):
            stripes.append((start / cells, index, min(_STRIPE, cells - start)))
    return [index for _, index, size in sorted(stripes) for _ in range(size)]


class Engine:
    """Runs one transfer at a time. After an unfinished one it is of no more use."""

    def __init__(self, udp: socket.socket, trees: Sequence[pb.Tree]) -> None:
        specs = np.array(
            [
                (t.lease, t.positions, t.words, int(ipaddress.IPv4Address(t.address)), t.udp_port)
                for t in trees
            ],
            np.uint32,
        )
        cells = np.array(_interleave(trees), np.uint32)
        self.cells = len(cells)
        self.stats = EngineStats()
        self._held: object = None  # what the transfer's pointers point to
        self._handle = lib.engine_new(
            udp.fileno(),
            specs.ctypes.data,
            len(specs),
            cells.ctypes.data,
            len(cells),
            ctypes.addressof(self.stats),
        )
        if not self._handle:
            raise ValueError("its trees hold no whole block, or have an unknown packet size")
        weakref.finalize(self, lib.engine_free, self._handle).atexit = False

    def start_raw(self, size: int) -> memoryview:
        """Return zeroed bytes to write into before `run`, which replaces them with the sum."""
        data = bytearray(size + -size % BLOCK_BYTES)
        self._held = first = ctypes.c_char.from_buffer(data)
        lib.engine_start_raw(self._handle, ctypes.addressof(first), size)
        return memoryview(data)[:size]

    def start_sum(self, tensor: Tensor, blocks: Blocks, opening: Exponents) -> None:
        """Sum `blocks`, given the agreed exponents of the first `cells` of them."""
        exponents = np.zeros(len(blocks), np.uint16)
        exponents[: self.cells] = opening
        self._held = tensor, blocks, exponents
        lib.engine_start_sum(
            self._handle, tensor.handle, blocks.ctypes.data, len(blocks), exponents.ctypes.data
        )

    def meet(self, meetings: Meetings) -> None:
        """Serve a rank's barriers and small sums; see `engine_meet`."""
        lib.engine_meet(self._handle, ctypes.byref(self.stats), ctypes.byref(meetings))

    def run(self, blocks: int, milliseconds: int) -> bool:
        """Work for at most that many blocks or that long. Return whether the transfer is over."""
        if lib.engine_run(self._handle, blocks, milliseconds):
            self._held = None
            return True
        return False
