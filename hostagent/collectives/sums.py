"""Collectives of large tensors, in lanes: sums, scatters and broadcasts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from hostagent.collectives.collective import Collective, Group, Statement
from hostagent.collectives.peer import PeerScatter, PeerSum, piece_blocks
from hostagent.collectives.tensor import Blocks, Tensor
from hostagent.engine._native import ffi, lib
from hostagent.ipc.request import HEAD_BLOCKS
from hostagent.transport.connection import Bytes, Tag
from hostagent.transport.mesh import Kind

_COPY_BLOCKS = 1 << 15  # in one message
_FAN = 3  # of the tree for a short broadcast


class Sum(Collective):
    """Sums that wait behind it on every host may join it, so that the link has no pause between."""

    splits = True
    _peers: ClassVar[type[PeerSum]] = PeerSum

    def __init__(self, group: Group, native: Any) -> None:
        super().__init__(group, native)
        self._tensor = Tensor(ffi.addressof(native, "tensor"))
        self._offered = False  # whether the last statements hold the peer sum's openings

    def divide(self, share: float, least: int) -> Callable[[], None] | None:
        blocks = self._blocks()
        count = max(round(len(blocks) * share * self.splits), least)
        self._narrow(blocks[:count])
        if count >= len(blocks):
            return None
        return functools.partial(self._sum, self.tag(Kind.SHARE), blocks[count:], [], lambda: None)

    def offer(self) -> bytes:
        """A short sum saves an exchange. A long one's ranks are still copying."""
        self._offered = self.blocks <= HEAD_BLOCKS
        return self._opening(self._blocks()).tobytes() if self._offered else b""

    def finish_on_peers(self, statements: Sequence[Statement]) -> None:
        openings = [np.frombuffer(said.body, np.uint8) for said in statements if self._offered]
        self._sum(self.tag(Kind.REST), self._blocks(), openings, self._group.requests.report)

    def holdings(self) -> bytes:
        """A bit for each of the attempt's blocks: whether it is done."""
        self._offered = False
        return np.packbits(self._tensor.done[self._blocks()]).tobytes()

    def send_result(self, host: int, holdings: Bytes) -> None:
        blocks = self._blocks()
        self._send(host, blocks[~_unpack_bits(holdings.tobytes(), len(blocks))])

    def receive_result(self, host: int) -> None:
        blocks = self._blocks()
        self._receive(host, blocks[~self._tensor.done[blocks]])

    def pool(self, statements: Sequence[Statement]) -> bool:
        if not any(said.body.strip(b"\0") for said in statements):
            # Some hosts may not have heard that other sums joined this one, so those leave again.
            joined = self._attempt.number == 0 and self._native.tensor.parts > 1
            if joined and not lib.collective_take_parts(self._native, 1):
                raise MemoryError
            return True
        blocks, me = self._blocks(), self._layout.index
        has = [_unpack_bits(said.body, len(blocks)) for said in statements]
        unclaimed, claims = ~np.logical_and.reduce(has), []
        for done in has:  # the first host that has a block sends it to those that lack it
            claims.append(np.flatnonzero(done & unclaimed))
            unclaimed &= ~done
        for host in self._layout.others:
            self._send(host, blocks[claims[me][~has[host][claims[me]]]])
        for host in self._layout.others:
            self._receive(host, blocks[claims[host][~has[me][claims[host]]]])
        self._narrow(blocks[unclaimed])
        return bool(unclaimed.any())

    def _blocks(self) -> Blocks:
        """Those that this attempt is to sum."""
        memory = ffi.buffer(self._attempt.blocks.start, 4 * self._attempt.count)
        return np.frombuffer(memory, np.uint32).copy()

    def _narrow(self, blocks: Blocks) -> None:
        """Restrict the attempt, before it begins or after it has failed."""
        numbers = ffi.from_buffer("uint32_t[]", blocks)
        lib.collective_retry(self._native, self._attempt.number, numbers, len(blocks))

    def _peer(self) -> PeerSum:
        return self._peers(self._layout, self._mesh, self._tensor)

    def _await_input(self, blocks: Blocks) -> None:
        while len(blocks) and not self._group.requests.await_input(int(blocks[-1]) + 1):
            self._group.detector.check()

    def _opening(self, blocks: Blocks) -> Bytes:
        self._await_input(blocks)
        return self._peer().opening(blocks)

    def _sum(
        self, tag: Tag, blocks: Blocks, openings: list[Bytes], progress: Callable[[], None]
    ) -> None:
        if not openings:
            own = self._opening(blocks)
            heard = {**self._mesh.exchange(tag, own), self._layout.index: own}
            openings = [heard[host] for host in sorted(heard)]
        self._peer().run(tag, blocks, openings, progress)

    def _send(self, host: int, blocks: Blocks) -> None:
        for start in range(0, len(blocks), _COPY_BLOCKS):
            results = self._tensor.results(blocks[start : start + _COPY_BLOCKS])
            self._mesh.send(host, self.tag(Kind.COPY), results)

    def _receive(self, host: int, blocks: Blocks) -> None:
        for start in range(0, len(blocks), _COPY_BLOCKS):
            results = self._mesh.receive(host, self.tag(Kind.COPY))
            self._tensor.store(blocks[start : start + _COPY_BLOCKS], results)


class Scatter(Sum):
    """A sum of which each rank wants one stretch: a reduce-scatter, or a reduce.

    A switch returns all of it to every host. The hosts alone send less than one copy each, so they
    need no help from a plan that has room for only a share.
    """

    splits, _peers = False, PeerScatter


class Broadcast(Sum):
    """A sum of raw words, to which all ranks but one give zeros."""

    splits = False

    def offer(self) -> bytes:
        return b""

    def _sum(
        self, tag: Tag, blocks: Blocks, openings: list[Bytes], progress: Callable[[], None]
    ) -> None:
        """Pieces follow each other down a chain of the hosts. One or two take a tree."""
        self._await_input(blocks)
        layout, root = self._layout, self._native.request.root
        hosts, first = len(layout.hosts), layout.host_of(root)
        place, piece = (layout.index - first) % hosts, piece_blocks(len(blocks), hosts)
        fan = 1 if len(blocks) > 2 * piece else _FAN
        children = range(fan * place + 1, min(fan * (place + 1) + 1, hosts))
        for start in range(0, len(blocks), piece):
            some = blocks[start : start + piece]
            if place:
                words = self._mesh.receive((first + (place - 1) // fan) % hosts, tag)
            else:
                words = self._tensor.results(some, layout.local.index(root)).view(np.uint8)
            for child in children:
                self._mesh.send((first + child) % hosts, tag, words)
            self._tensor.store(some, words)
            progress()


def _unpack_bits(bits: bytes, count: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=count).view(np.bool_)
