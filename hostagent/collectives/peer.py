"""The peer path: the sum that a switch would make, made between the hosts over TCP."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from hostagent.collectives.tensor import REDO, Blocks, Exponents, Tensor
from hostagent.group.layout import Layout
from hostagent.transport.connection import Tag
from hostagent.transport.mesh import Mesh
from p4src.protocol import BLOCK_BYTES

PIECE_BYTES = 1 << 20  # at most, in one message of the ring; so large that Python costs little
_PIECE_BLOCKS = PIECE_BYTES // BLOCK_BYTES
_LEAST_PIECE_BLOCKS = 16
# Rings are under way at once, so that a link has a piece to carry while its host adds another.
_RINGS, _RINGS_OF_LARGEST_PIECES = 4, 2
_REDO_BLOCKS = 8192  # of raw values that one host reduces at a time


class PeerSum:
    """Sums some blocks of a tensor. Every host must run it with the same tag and blocks."""

    def __init__(self, layout: Layout, mesh: Mesh, tag: Tag, tensor: Tensor) -> None:
        self._layout, self._mesh, self._tag, self._tensor = layout, mesh, tag, tensor

    def run(self, blocks: Blocks, progress: Callable[[], None]) -> None:
        exponents = self._tensor.exponents(blocks)
        for theirs in self._mesh.exchange(self._tag, exponents.copy()).values():
            np.maximum(exponents, theirs.view(np.uint16), out=exponents)
        self._tensor.done[blocks[exponents == 0]] = True  # zero on every rank
        plain = (exponents != REDO) & (exponents != 0)
        self._sum_lanes(blocks[plain], exponents[plain], progress)

        redo = blocks[exponents == REDO]
        step = max(_REDO_BLOCKS // self._layout.world, 1) * len(self._layout.hosts)
        for start in range(0, len(redo), step):
            self._sum_raw(redo[start : start + step])

    def _sum_lanes(
        self, blocks: Blocks, exponents: Exponents, progress: Callable[[], None]
    ) -> None:
        hosts = len(self._layout.hosts)
        piece = -(-len(blocks) // (hosts * _RINGS))
        step = hosts * min(max(piece, _LEAST_PIECE_BLOCKS), _PIECE_BLOCKS)
        most = _RINGS if piece < _PIECE_BLOCKS else _RINGS_OF_LARGEST_PIECES
        waiting = deque(range(0, len(blocks), step))
        rings: deque[Iterator[bool]] = deque()
        # All hosts take the rings' turns in the same order, so one stream carries them all.
        while waiting or rings:
            if waiting and len(rings) < most:
                part = slice(start := waiting.popleft(), start + step)
                ring = self._ring(blocks[part], exponents[part])
            else:
                ring = rings.popleft()
            if next(ring, False):
                rings.append(ring)
            else:
                progress()

    def _ring(self, blocks: Blocks, exponents: Exponents) -> Iterator[bool]:
        """A ring all-reduce that yields before each wait.

        Each host starts one piece on its way. For a lap each host adds to it; then its sum goes
        round. Lanes are integers, so the order of adding does not show in the result.
        """
        tensor, me, hosts = self._tensor, self._layout.index, len(self._layout.hosts)
        for hop in range(2 * hosts - 1):
            starter = (me - hop) % hosts
            piece = slice(len(blocks) * starter // hosts, len(blocks) * (starter + 1) // hosts)
            size = len(blocks[piece]) * BLOCK_BYTES
            if hop == 0:
                lanes = np.empty(size, np.uint8)
            else:
                yield True
                if not size:
                    continue
                lanes = self._mesh.receive((me - 1) % hosts, self._tag)
                if len(lanes) != size:
                    raise ValueError(f"a peer sent {len(lanes)} bytes where {size} were due")
            if hop < hosts:
                tensor.encode(blocks[piece], exponents[piece], lanes, add=hop > 0)
            if size and hop < 2 * hosts - 2:
                self._mesh.send((me + 1) % hosts, self._tag, lanes)
            if hop >= hosts - 1:
                tensor.decode(blocks[piece], exponents[piece], lanes)

    def _sum_raw(self, blocks: Blocks) -> None:
        """Each host sums a part of the blocks in float64, in rank order, for all."""
        layout, mesh, tensor = self._layout, self._mesh, self._tensor
        parts = np.array_split(blocks, len(layout.hosts))
        for host in layout.others:
            mesh.send(host, self._tag, tensor.inputs(parts[host]))
        mine = parts[layout.index]
        rows = np.empty((layout.world, len(mine), tensor.block_values), np.float32)
        rows[layout.local] = tensor.inputs(mine)
        for host in layout.others:
            shape = len(layout.ranks[host]), *rows.shape[1:]
            rows[layout.ranks[host]] = mesh.receive(host, self._tag).view(np.float32).reshape(shape)
        result = tensor.reduce(rows)
        for host, theirs in {**mesh.exchange(self._tag, result), layout.index: result}.items():
            tensor.store(parts[host], theirs)
