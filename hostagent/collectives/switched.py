"""The switch path under one plan. C runs the collectives; this decides when to give the plan up."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Iterable

from controlplane.api import controller_pb2 as pb
from hostagent.collectives.collective import Collective, Fault, Group, Objection
from hostagent.collectives.meter import LARGE_BLOCKS, UNPACED_SUMS, Meter
from hostagent.engine.engine import Engine, Event
from hostagent.transport.connection import PeerConnection

STALL_SECONDS = 1.0  # without a result, while every rank has given its part
_LEAST_ON_SERVERS = 16  # blocks. So few would only wait for the peer path's many hops.

_BROKEN = {
    Event.MISMATCH: "the switch returned a sum that the hosts did not send",
    Event.WORN: "the lease's round numbers are used up",
}


class PlanFailed(Exception):
    def __init__(self, objection: Objection) -> None:
        self.objection = objection


class SwitchPath:
    def __init__(
        self,
        plan: pb.Plan,
        udp: socket.socket,
        group: Group,
        objection: Callable[[int], Objection | None],
        whole: bool = False,
        meter: Meter | None = None,
    ) -> None:
        """`objection` gives the reason, if there is one, to stop using a plan's version.

        With `whole`, the switches sum all of a tensor, however few slots they have for it.
        """
        self.plan = plan
        self.proven = False  # it has carried a collective
        self._group, self._objection = group, objection
        self._share = 1.0 if whole else min(round(sum(tree.share for tree in plan.trees), 6), 1.0)
        self._engine = Engine(udp, plan, self._share < 1, group.requests.native)
        self._meter = meter if plan.on_servers else None
        if self._meter is not None:
            self._meter.follow(plan, self._engine)
        self._large_sums = 0
        self._paced: PeerConnection | None = None
        self.silent: list[str] = []  # the addresses of servers that have stopped answering

    def serve(self) -> Event:
        """Let C take, run and answer collectives, until it needs a decision."""
        return self._engine.run_all(whole=self._share == 1 and self._meter is None)

    def divide(self, collective: Collective, ring_rate: float) -> Callable[[], None] | None:
        """Return what sums the blocks that the plan has no room for. One window needs no help.

        TCP would push the servers' packets aside in bursts, and a server cannot catch up. So the
        ring is held to `ring_rate`, if there is one, until `run` is over.
        """
        least = _LEAST_ON_SERVERS if self.plan.on_servers else self._engine.cells
        blocks = collective.blocks * collective.splits  # the others show no rates
        rest = None if self._share == 1 else collective.divide(self._share, least)
        self._large_sums += blocks >= LARGE_BLOCKS
        if rest and blocks and ring_rate and self._large_sums > UNPACED_SUMS:
            layout, peers = self._group.layout, self._group.detector.mesh.peers
            self._paced = peers[(layout.index + 1) % len(layout.hosts)]
            self._paced.pace(ring_rate)
        return rest if self._meter is None else self._meter.begin(blocks, rest)

    def conclude(self) -> None:
        """Call it when both parts of an attempt are over."""
        if self._meter is not None:
            self._meter.end()

    def run(self) -> bool:
        """Take the attempt to its end, from wherever it is. Raises PlanFailed.

        Returns False if it left blocks that lanes cannot carry, which it then did on every host.
        """
        try:
            return self._run()
        finally:
            if self._paced is not None:
                self._paced.pace(None)
                self._paced = None
            if self._meter is not None:
                self._meter.tick(last=True)

    def _run(self) -> bool:
        requests, detector = self._group.requests, self._group.detector
        quiet_since = time.monotonic()
        while True:
            detector.check()
            if objection := self._objection(self.plan.version):
                raise PlanFailed(objection)
            if (event := self._engine.run()) != Event.WAITING:
                break
            if self._meter is not None:
                self._meter.tick()
            now = time.monotonic()
            quiet_since = now if detector.absent() else max(quiet_since, requests.summed_at)
            if now - quiet_since > STALL_SECONDS:
                trees = zip(self.plan.trees, self._engine.progress(), strict=True)
                awaited = [tree for tree, progress in trees if progress.awaited]
                self.silent = sorted({tree.address for tree in awaited if self.plan.on_servers})
                raise self._broken(self._describe_stall(awaited or self.plan.trees))
        if event in _BROKEN:
            raise self._broken(_BROKEN[event])
        requests.current(event)
        self.proven = True
        return event == Event.FINISHED

    def _broken(self, text: str) -> PlanFailed:
        return PlanFailed(Objection(self.plan.version, Fault.BROKEN, text))

    def _describe_stall(self, trees: Iterable[pb.Tree]) -> str:
        switches = ", ".join(sorted({tree.switch for tree in trees}))
        host, error = self._group.layout.here, self._group.requests.native.stats.error
        cause = f" (sending fails: {os.strerror(error)})" if error else ""
        return (
            f"{host} has had no result from switch {switches} for {STALL_SECONDS:g} s, though "
            f"every rank has sent its part{cause}"
        )
