"""The switch path: one attempt at a collective through the trees of one plan."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Callable

import numpy as np

from controlplane.api import controller_pb2 as pb
from hostagent.collectives.collective import Collective
from hostagent.collectives.tensor import Blocks, Exponents, Tensor
from hostagent.engine.engine import Engine
from hostagent.engine.library import Meetings, lib
from hostagent.group.detector import FailureDetector
from hostagent.group.layout import Layout
from hostagent.ipc.messages import SMALL_BYTES
from p4src.protocol import BLOCK_BYTES

STALL_SECONDS = 1.0  # without a result, while every rank has given its part
_SLICE_MILLISECONDS = 50  # between looks at anything but packets
_SLICE_BLOCKS, _LAST_SLICE_BLOCKS = 4096, 512
_DIGEST_BYTES = 8
_LAST_ROUND = 1 << 31  # leaves room for the largest tensor


class PlanFailed(Exception):
    """The plan is of no more use. The text says why."""


class SwitchPath:
    def __init__(
        self,
        plan: pb.Plan,
        udp: socket.socket,
        layout: Layout,
        detector: FailureDetector,
        objection: Callable[[int], str | None],
    ) -> None:
        """`objection` gives the reason, if there is one, to stop using a plan's version."""
        self.plan = plan
        self.engine = Engine(udp, plan.trees)
        self.proven = False  # it has carried a collective
        self._layout, self._detector, self._objection = layout, detector, objection
        self._share = min(round(sum(tree.share for tree in plan.trees), 6), 1.0)
        self._first_rank = sum(map(len, layout.ranks[: layout.index]))
        room = len(layout.hosts) * (_DIGEST_BYTES + SMALL_BYTES) + BLOCK_BYTES
        self._meeting, self._met = np.empty(room, np.uint8), np.empty(room, np.uint8)
        in_rank_order = all(list(ranks) == [host] for host, ranks in enumerate(layout.ranks))
        self._meetings = Meetings(
            self._meeting.ctypes.data,
            self._met.ctypes.data,
            host=layout.index,
            hosts=len(layout.hosts),
            largest=SMALL_BYTES if in_rank_order else 0,
        )

    def meet(self, rank: int, earlier: tuple[int, int, int]) -> int:
        """Let the engine serve barriers and small sums from that socket. Return how many ended.

        It may leave one under way, which `run` then takes over. `earlier` are the counters that
        the engine's own do not include.
        """
        meetings, worn = self._meetings, self.engine.stats.round >= _LAST_ROUND
        if meetings.started or worn or self._objection(self.plan.version):
            return 0
        meetings.rank, meetings.number = rank, self._detector.collective
        meetings.switch_bytes, meetings.peer_bytes, meetings.retransmits = earlier
        self.engine.meet(meetings)
        return int(meetings.ended)

    def last_gathered(self) -> bytes:
        """All payloads of the last collective that `meet` has ended."""
        return self._met.data[: self._meetings.kept_bytes].tobytes()

    def divide(self, blocks: Blocks) -> tuple[Blocks, Blocks]:
        """The blocks for the switches and those for the peers. One window's worth needs no help."""
        count = max(round(len(blocks) * self._share), self.engine.cells)
        return blocks[:count], blocks[count:]

    def run(self, collective: Collective) -> None:
        """Raises PlanFailed. Blocks that lanes cannot carry are left undone, on every host."""
        self._look_up()
        if self.engine.stats.round >= _LAST_ROUND:
            raise PlanFailed("the lease's round numbers are used up")
        layout, tensor = self._layout, collective.tensor
        if tensor is None:
            size = len(collective.payload) // len(layout.local)
            collective.gathered = self._gather(
                collective, collective.payload, self._first_rank * size, layout.world * size
            )
        else:
            blocks, opening = self._open(collective, tensor, self._may_join(collective))
            assert collective.tensor is not None
            self.engine.start_sum(collective.tensor, blocks, opening)
            collective.ask_for_input()
            self._finish(collective)
        self.proven = True

    def _may_join(self, collective: Collective) -> bool:
        """Not once hosts may have summed some blocks, or be summing a share among themselves."""
        return collective.attempt == 0 and self._share == 1

    def _open(
        self, collective: Collective, tensor: Tensor, may_join: bool
    ) -> tuple[Blocks, Exponents]:
        """Agree on the waiting sums that join this one, and on the blocks to send.

        Return those, and the exponents of the first window of them.
        """
        blocks, cells = collective.blocks, self.engine.cells
        collective.wait_for_input(blocks[:cells], self._detector.check)
        followers = collective.followers() if may_join else []
        facts = np.array([len(followers), tensor.sparse()], np.uint16)
        rows = self._compare(collective, np.concatenate([tensor.exponents(blocks[:cells]), facts]))
        joining, sparse = rows[:, -2:].min(axis=0)
        if joining:
            collective.take(joined := tensor.with_parts([*tensor.parts, *followers[:joining]]))
            return self._open(collective, joined, may_join=False)
        if not sparse:
            return blocks, rows[:, :-2].max(axis=0)
        blocks = self._leave_out_zeros(collective, tensor)
        return blocks, self._compare(collective, tensor.exponents(blocks[:cells])).max(axis=0)

    def _leave_out_zeros(self, collective: Collective, tensor: Tensor) -> Blocks:
        """Return the blocks that are not zero on some host. The switch counts those hosts."""
        blocks, counter = collective.blocks, "u1" if len(self._layout.hosts) < 256 else ">u2"
        collective.wait_for_input(blocks, self._detector.check)
        own = (tensor.exponents(blocks) != 0).astype(counter).tobytes()
        needed = np.frombuffer(self._gather(collective, own, 0, len(own)), counter) != 0
        tensor.done[blocks[~needed]] = True
        kept: Blocks = blocks[needed]
        return kept

    def _compare(self, collective: Collective, own: Exponents) -> Exponents:
        """A row from each host."""
        hosts, size = len(self._layout.hosts), own.nbytes
        every = self._gather(collective, own.tobytes(), self._layout.index * size, hosts * size)
        return np.frombuffer(every, np.uint16).reshape(hosts, len(own))

    def _gather(self, collective: Collective, own: bytes, offset: int, total: int) -> bytes:
        """Each host writes its own bytes and zeros elsewhere, so the sum is an exact all-gather.

        Digests of the description go first, at places that do not depend on it.
        """
        hosts, index = len(self._layout.hosts), self._layout.index
        text, start = collective.description, hosts * _DIGEST_BYTES
        if collective.tensor is not None:
            text = b"".join([part.description for part in collective.tensor.parts])
        value = lib.collective_digest(collective.number, collective.attempt, text, len(text))
        digest = value.to_bytes(_DIGEST_BYTES, sys.byteorder)
        if self._meetings.started:
            self._meetings.started, data = 0, self._meeting.data[: start + total]
        else:
            data = self.engine.start_raw(start + total)
            data[index * _DIGEST_BYTES : (index + 1) * _DIGEST_BYTES] = digest
            data[start + offset : start + offset + len(own)] = own
        self._finish(collective)
        if data[:start] != digest * hosts:
            raise PlanFailed("the switch returned a sum that the hosts did not send")
        return data[start:].tobytes()

    def _finish(self, collective: Collective) -> None:
        detector, stats = self._detector, self.engine.stats
        results, quiet_since = stats.results, time.monotonic()
        while not self.engine.run(_slice(collective.tensor), _SLICE_MILLISECONDS):
            self._look_up()
            now = time.monotonic()
            if stats.results != results:
                results = stats.results
                detector.summed = quiet_since = now
                if collective.tensor is not None:
                    collective.progress(collective.tensor)
            elif detector.absent():
                quiet_since = now
            elif now - quiet_since > STALL_SECONDS:
                raise PlanFailed(self._describe_stall())
        detector.summed = time.monotonic()

    def _look_up(self) -> None:
        self._detector.check()
        if reason := self._objection(self.plan.version):
            raise PlanFailed(reason)

    def _describe_stall(self) -> str:
        switches = ", ".join(sorted({tree.switch for tree in self.plan.trees}))
        host, error = self._layout.here, self.engine.stats.error
        cause = f" (sending fails: {os.strerror(error)})" if error else ""
        return (
            f"{host} has had no result from switch {switches} for {STALL_SECONDS:g} s, though "
            f"every rank has sent its part{cause}"
        )


def _slice(tensor: Tensor | None) -> int:
    """How many blocks to sum next. The last slice is short: no packets hide the copying of it."""
    left = tensor.count - tensor.finished() if tensor else 0
    if left <= 2 * _LAST_SLICE_BLOCKS:
        return _SLICE_BLOCKS
    return min(_SLICE_BLOCKS, left - _LAST_SLICE_BLOCKS)
