"""The C packet engine, for one plan of one process group."""

from __future__ import annotations

import enum
import ipaddress
import socket
from collections.abc import Sequence
from typing import Any

from controlplane.api import controller_pb2 as pb
from hostagent.engine._native import ffi, lib
from p4src.protocol import BLOCK_BYTES


class Event(enum.IntEnum):
    """Why C hands the group's thread back; native/collective.h explains each."""

    INTERRUPTED = lib.EVENT_INTERRUPTED
    REFUSED = lib.EVENT_REFUSED
    DISAGREEMENT = lib.EVENT_DISAGREEMENT
    NO_MEMORY = lib.EVENT_NO_MEMORY
    TAKEN = lib.EVENT_TAKEN
    WAITING = lib.EVENT_WAITING
    FINISHED = lib.EVENT_FINISHED
    INEXACT = lib.EVENT_INEXACT
    MISMATCH = lib.EVENT_MISMATCH
    WORN = lib.EVENT_WORN


def _interleave(trees: Sequence[pb.Tree]) -> list[int]:
    """The tree of each cell: a batch of each tree by turns, spread evenly, so all carry at once."""
    stripes = []
    for index, tree in enumerate(trees):
        cells = tree.positions * tree.words * 4 // BLOCK_BYTES
        for start in range(0, cells, lib.BATCH_BLOCKS):
            stripes.append((start / cells, index, min(lib.BATCH_BLOCKS, cells - start)))
    return [index for _, index, size in sorted(stripes) for _ in range(size)]


class Engine:
    """After an attempt that it left unfinished, it is of no more use."""

    def __init__(self, udp: socket.socket, trees: Sequence[pb.Tree], requests: Any) -> None:
        """`requests` is the `struct requests` that it serves. Raises ValueError."""
        specs = [
            (t.lease, t.positions, t.words, int(ipaddress.IPv4Address(t.address)), t.udp_port)
            for t in trees
        ]
        cells, stats = _interleave(trees), ffi.addressof(requests, "stats")
        if not (
            engine := lib.engine_new(udp.fileno(), specs, len(specs), cells, len(cells), stats)
        ):
            raise ValueError("its trees hold no whole block, or have an unknown packet size")
        self._engine, self._requests = ffi.gc(engine, lib.engine_free), requests
        self.cells = len(cells)

    def run(self) -> Event:
        """Go on with the current collective, for a short while at most."""
        return Event(lib.attempt_run(self._requests, self._engine))

    def run_all(self, whole: bool) -> Event:
        """Serve collectives until one needs Python; see `attempt_all`."""
        return Event(lib.attempt_all(self._requests, self._engine, whole))
