"""The C packet engine, for one plan of one process group."""

from __future__ import annotations

import enum
import ipaddress
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from controlplane.api import controller_pb2 as pb
from hostagent.engine._native import ffi, lib
from p4src.protocol import BLOCK_BYTES

# A switch takes whole batches best. Servers have to get their shares of a short tensor too.
_STRIPE_OF_SERVERS = 2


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


class Progress(NamedTuple):
    """What a tree has done so far."""

    blocks: int
    seconds: float  # for which it had blocks left to sum
    awaited: bool


def _interleave(trees: Sequence[pb.Tree], stripe: int) -> list[int]:
    """The tree of each cell: a stripe of each by turns, spread evenly, so all carry at once."""
    stripes = []
    for index, tree in enumerate(trees):
        cells = tree.positions * tree.words * 4 // BLOCK_BYTES
        for start in range(0, cells, stripe):
            stripes.append(((start + stripe / 2) / cells, index, min(stripe, cells - start)))
    return [index for _, index, size in sorted(stripes) for _ in range(size)]


class Engine:
    """After an attempt that it left unfinished, it is of no more use."""

    def __init__(self, udp: socket.socket, plan: pb.Plan, beside_ring: bool, requests: Any) -> None:
        """`requests` is the `struct requests` that it serves. Raises ValueError."""
        specs = [
            (t.lease, t.positions, t.words, int(ipaddress.IPv4Address(t.address)), t.udp_port)
            for t in plan.trees
        ]
        cells = _interleave(plan.trees, _STRIPE_OF_SERVERS if plan.on_servers else lib.BATCH_BLOCKS)
        to_servers = lib.ROUTE_SERVERS_AND_RING if beside_ring else lib.ROUTE_SERVERS
        route = to_servers if plan.on_servers else lib.ROUTE_SWITCHES
        stats = ffi.addressof(requests, "stats")
        engine = lib.engine_new(udp.fileno(), specs, len(specs), cells, len(cells), route, stats)
        if not engine:
            raise ValueError("its trees hold no whole block, or have an unknown packet size")
        self._engine, self._requests = ffi.gc(engine, lib.engine_free), requests
        self.cells, self._trees, self.stats = len(cells), len(specs), stats

    def progress(self) -> list[Progress]:
        """Of each tree."""
        trees = (lib.engine_progress(self._engine, tree) for tree in range(self._trees))
        return [Progress(tree.blocks, tree.busy / 1e9, tree.awaited) for tree in trees]

    def run(self) -> Event:
        """Go on with the current collective, for a short while at most."""
        return Event(lib.attempt_run(self._requests, self._engine))

    def run_all(self, whole: bool) -> Event:
        """Serve collectives until one needs Python; see `attempt_all`."""
        return Event(lib.attempt_all(self._requests, self._engine, whole))
