"""The peer path: the sum that a switch would make, made between the hosts over TCP."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hostagent.collectives.tensor import REDO, Blocks, Exponents, Tensor, merge_exponents
from hostagent.group.layout import Layout
from hostagent.transport.connection import Bytes, Tag
from hostagent.transport.mesh import Mesh
from p4src.protocol import BLOCK_BYTES

PIECE_BYTES = 1 << 20  # at most, in one message of the ring; so large that Python costs little
_PIECE_BLOCKS = PIECE_BYTES // BLOCK_BYTES
_LEAST_PIECE_BLOCKS = 16
# Rings are under way at once, so that a link has a piece to carry while its host adds another.
_RINGS, _RINGS_OF_LARGEST_PIECES = 4, 2
_REDO_BLOCKS = 8192  # of raw values that one host reduces at a time
_TALLY_BLOCKS = 1 << 20  # whose tallies are added up at a time
_TALLY = np.dtype(">u2")

Places = NDArray[np.intp]  # in a list of blocks


def piece_blocks(blocks: int, hosts: int) -> int:
    """How many of so many blocks go into one message."""
    return min(max(-(-blocks // (hosts * _RINGS)), _LEAST_PIECE_BLOCKS), _PIECE_BLOCKS)


class PeerSum:
    """Sums some blocks of a tensor."""

    def __init__(self, layout: Layout, mesh: Mesh, tensor: Tensor) -> None:
        self._layout, self._mesh, self._tensor = layout, mesh, tensor

    def opening(self, blocks: Blocks) -> Bytes:
        """What every host has to hear from this one first."""
        return self._tensor.exponents(blocks).view(np.uint8)

    def run(
        self, tag: Tag, blocks: Blocks, openings: Sequence[Bytes], progress: Callable[[], None]
    ) -> None:
        """Every host must call it with the same tag, blocks and openings."""
        self._tag, self._openings = tag, openings
        exponents = np.zeros(len(blocks), np.uint16)
        for opening in openings:
            merge_exponents(exponents, opening[: exponents.nbytes])
        self._tensor.done[blocks[exponents == 0]] = True  # zero on every rank
        plain = np.flatnonzero((exponents != REDO) & (exponents != 0))
        for start in range(0, len(plain), _TALLY_BLOCKS):
            some = plain[start : start + _TALLY_BLOCKS]
            self._tally(blocks[some], exponents[some])

        hosts = len(self._layout.hosts)
        piece = piece_blocks(len(plain), hosts)
        most = _RINGS if piece < _PIECE_BLOCKS else _RINGS_OF_LARGEST_PIECES
        cuts = self._cut(blocks, plain, piece)
        waiting = deque(self._ring(blocks, exponents, each) for each in cuts)
        rings: deque[Iterator[bool]] = deque()
        # All hosts take the rings' turns in the same order, so one stream carries them all.
        while waiting or rings:
            ring = (waiting if waiting and len(rings) < most else rings).popleft()
            if next(ring, False):
                rings.append(ring)
            else:
                progress()

        redo = blocks[exponents == REDO]
        step = max(_REDO_BLOCKS // self._layout.world, 1) * len(self._layout.hosts)
        for start in range(0, len(redo), step):
            self._sum_raw(redo[start : start + step])

    def _cut(self, blocks: Blocks, places: Places, piece: int) -> Iterator[list[Places]]:
        """For each ring, the piece that each host starts."""
        hosts = len(self._layout.hosts)
        for start in range(0, len(places), hosts * piece):
            yield np.array_split(places[start : start + hosts * piece], hosts)

    def _hops(self) -> int:
        return 2 * len(self._layout.hosts) - 1

    def _tally(self, blocks: Blocks, exponents: Exponents) -> None:
        """Each host adds up a part of the codec's tallies, for all."""
        layout, mesh = self._layout, self._mesh
        for round in itertools.count():
            if not len(own := self._tensor.tally(blocks, exponents, round)):
                return
            parts = np.array_split(own.view(_TALLY), len(layout.hosts))
            for host in layout.others:
                mesh.send(host, self._tag, parts[host])
            total = parts[layout.index].copy()
            for host in layout.others:
                total += mesh.receive(host, self._tag).view(_TALLY)
            sums = {**mesh.exchange(self._tag, total), layout.index: total.view(np.uint8)}
            joined = np.concatenate([sums[host] for host in sorted(sums)]).reshape(own.shape)
            self._tensor.keep_tallies(blocks, exponents, round, joined)

    def _ring(self, blocks: Blocks, exponents: Exponents, pieces: list[Places]) -> Iterator[bool]:
        """A ring that yields before each wait.

        Each host starts one piece on its way. For a lap each host adds to it; then its sum goes
        round. Lanes are integers, so the order of adding does not show in the result.
        """
        tensor, me, hosts, hops = self._tensor, self._layout.index, len(pieces), self._hops()
        for hop in range(hops):
            piece = pieces[(me - hop) % hosts]
            if hop:
                yield True
            if not (size := len(piece) * BLOCK_BYTES):
                continue
            lanes = (
                self._mesh.receive((me - 1) % hosts, self._tag) if hop else np.empty(size, np.uint8)
            )
            if len(lanes) != size:
                raise ValueError(f"a peer sent {len(lanes)} bytes where {size} were due")
            if hop < hosts:
                tensor.encode(blocks[piece], exponents[piece], lanes, add=hop > 0)
            if hop < hops - 1:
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


class PeerScatter(PeerSum):
    """Half of the ring: each piece ends at a host that wants it, and goes no further."""

    def opening(self, blocks: Blocks) -> Bytes:
        return np.concatenate([super().opening(blocks), np.packbits(self._tensor.wanted(blocks))])

    def _cut(self, blocks: Blocks, places: Places, piece: int) -> Iterator[list[Places]]:
        bits = np.stack([opening[2 * len(blocks) :] for opening in self._openings])
        wanted = np.unpackbits(bits, axis=1).view(np.bool_)[:, places]
        wanted = np.roll(wanted, 1, axis=0)  # a piece starts at the host after its owner
        # A result replaces the input, so the blocks of several owners must share one ring.
        if (shared := wanted.sum(axis=0) > 1).any():
            yield [places[row & shared] for row in wanted]
        owned = [places[row & ~shared] for row in wanted]
        for start in range(0, max(map(len, owned)), piece):
            yield [each[start : start + piece] for each in owned]

    def _hops(self) -> int:
        return len(self._layout.hosts)
