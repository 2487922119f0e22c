"""The switch path under one plan. C runs the collectives; this decides when to give the plan up."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable

from controlplane.api import controller_pb2 as pb
from hostagent.collectives.collective import Collective, Fault, Group, Objection
from hostagent.engine.engine import Engine, Event

STALL_SECONDS = 1.0  # without a result, while every rank has given its part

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
    ) -> None:
        """`objection` gives the reason, if there is one, to stop using a plan's version.

        With `whole`, the switches sum all of a tensor, however few slots they have for it.
        """
        self.plan = plan
        self.proven = False  # it has carried a collective
        self._group, self._objection = group, objection
        self._engine = Engine(udp, plan.trees, group.requests.native)
        self._share = 1.0 if whole else min(round(sum(tree.share for tree in plan.trees), 6), 1.0)

    def serve(self) -> Event:
        """Let C take, run and answer collectives, until it needs a decision."""
        return self._engine.run_all(whole=self._share == 1)

    def divide(self, collective: Collective) -> Callable[[], None] | None:
        """Return what sums the blocks that the plan has no room for. One window needs no help."""
        return None if self._share == 1 else collective.divide(self._share, self._engine.cells)

    def run(self, collective: Collective) -> bool:
        """Take the attempt to its end, from wherever it is. Raises PlanFailed.

        Returns False if it left blocks that lanes cannot carry, which it then did on every host.
        """
        requests, detector = self._group.requests, self._group.detector
        quiet_since = time.monotonic()
        while True:
            detector.check()
            if objection := self._objection(self.plan.version):
                raise PlanFailed(objection)
            if (event := self._engine.run()) != Event.WAITING:
                break
            now = time.monotonic()
            quiet_since = now if detector.absent() else max(quiet_since, requests.summed_at)
            if now - quiet_since > STALL_SECONDS:
                raise self._broken(self._describe_stall())
        if event in _BROKEN:
            raise self._broken(_BROKEN[event])
        requests.current(event)
        self.proven = True
        return event == Event.FINISHED

    def _broken(self, text: str) -> PlanFailed:
        return PlanFailed(Objection(self.plan.version, Fault.BROKEN, text))

    def _describe_stall(self) -> str:
        switches = ", ".join(sorted({tree.switch for tree in self.plan.trees}))
        host, error = self._group.layout.here, self._group.requests.native.stats.error
        cause = f" (sending fails: {os.strerror(error)})" if error else ""
        return (
            f"{host} has had no result from switch {switches} for {STALL_SECONDS:g} s, though "
            f"every rank has sent its part{cause}"
        )
