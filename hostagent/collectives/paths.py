"""Takes each collective down the switch path or the peer path, the same one on every host.

Hosts without a plan open each collective with a statement to all, which names the plan that they
have been offered. When all name the same, they adopt it at once. They leave it in a failover.
A new plan thus takes effect at the same block of the same collective everywhere.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from hostagent.collectives.collective import Collective
from hostagent.collectives.failover import Failover, Statement, compare
from hostagent.collectives.peer import PeerSum
from hostagent.collectives.switched import PlanFailed, SwitchPath
from hostagent.collectives.tensor import Blocks, Tensor
from hostagent.control.plans import PlanWatcher
from hostagent.group.detector import FailureDetector
from hostagent.group.layout import GroupError, Layout
from hostagent.ipc import messages
from hostagent.transport.connection import Tag
from hostagent.transport.mesh import Kind

# Trying a switch that takes leases but no packets costs a stall, so tries get rarer.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 16.0
_REVOKED = "the controller took the leases back"


class Paths:
    def __init__(
        self,
        layout: Layout,
        detector: FailureDetector,
        plans: PlanWatcher,
        udp: socket.socket,
        announce: Callable[[messages.Path, str], None],
    ) -> None:
        """`announce` hears of each change of path, with the reason."""
        self._layout, self._detector, self._plans, self._udp = layout, detector, plans, udp
        self._announce = announce
        self._mesh = detector.mesh
        self._failover = Failover(layout, detector.mesh)
        self._helper = ThreadPoolExecutor(1)
        self._switch: SwitchPath | None = None
        self._left = (0, "")  # the last plan that the hosts left, and why
        self._pause, self._next_try = _FIRST_PAUSE_SECONDS, 0.0
        self._bytes = self._retransmits = 0  # under earlier plans
        self.path: messages.Path | None = None
        self.reason = ""  # for that path

    def counters(self) -> tuple[int, int, int, int]:
        """The values of `messages.COUNTERS`."""
        sent, resent = self._bytes, self._retransmits
        if self._switch is not None:
            sent += self._switch.engine.stats.bytes
            resent += self._switch.engine.stats.retransmits
        return messages.PATHS.index(self.path or "peer"), sent, self._mesh.sent, resent

    def run(self, collective: Collective) -> None:
        while True:
            if self._switch is None:
                statements = self._open(collective)
                if self._switch is None:
                    self._take("peer", self.why_no_switch())
                    self._finish_on_peers(collective, statements)
                    break
            if self._attempt(collective, self._switch):
                break
            collective.attempt += 1
        self._mesh.forget(collective.number)

    def meet(self, rank: int) -> int:
        """The short way for barriers and small sums, if the host's only rank is at that socket.

        Returns how many have ended. If none, the next message is for `run`.
        """
        if self._switch is None or self.path != "switch":
            return 0
        ended = self._switch.meet(rank, (self._bytes, self._mesh.sent, self._retransmits))
        if ended:
            self._detector.summed = time.monotonic()
            last = self._detector.collective + ended - 1
            self._failover.keep(Collective(last, b"", gathered=self._switch.last_gathered()))
            self._detector.advance(ended)
        return ended

    def leased(self) -> bool:
        """Whether this host has a plan that it would use."""
        return self._plans.plan.version > self._left[0] and time.monotonic() >= self._next_try

    def why_no_switch(self) -> str:
        plan = self._plans.plan
        if not plan.trees:
            return plan.reason
        return self._left[1] or "another host has no leases"

    def release_result(self) -> None:
        if (kept := self._failover.kept()) is not None and self._detector.all_have(kept):
            self._failover.release(kept)

    def close(self) -> None:
        self._helper.shutdown()

    def _open(self, collective: Collective) -> list[Statement]:
        plan = self._plans.plan
        usable = plan.version > self._left[0] and self.leased()
        own = Statement(collective.description, plan.version * usable, body=collective.payload)
        tag = Tag(Kind.OPEN, collective.number, collective.attempt)
        theirs = {h: Statement.unpack(m) for h, m in self._mesh.exchange(tag, own.pack()).items()}
        statements = compare(self._layout, {**theirs, self._layout.index: own})
        if own.version and all(said.version == own.version for said in statements):
            try:
                self._switch = SwitchPath(
                    plan, self._udp, self._layout, self._detector, self._objection
                )
            except ValueError as error:
                raise GroupError(f"the controller's plan is unusable: {error}") from None
        return statements

    def _attempt(self, collective: Collective, switch: SwitchPath) -> bool:
        """Go through the switches. Return False if that leaves something for another attempt."""
        collective.blocks, beside = switch.divide(collective.blocks)
        share: Future[None] | None = None
        if len(beside):
            share = self._helper.submit(self._sum, collective, Kind.SHARE, beside, lambda _: None)
        version, reason = 0, ""
        try:
            switch.run(collective)
        except PlanFailed as failure:
            version, reason = switch.plan.version, str(failure)
        else:
            self._take("switch", switch.plan.reason)
            self._pause = _FIRST_PAUSE_SECONDS
            if collective.tensor is None or collective.tensor.done[collective.blocks].all():
                if share is not None:
                    share.result()
                self._failover.keep(collective)
                return True

        statements = self._failover.call(collective, version, reason)
        if share is not None:
            share.result()
        if statements is None:
            return True  # if the plan has failed, the next collective finds all hosts knowing it
        if reasons := [said.reason for said in statements if said.version]:
            self._leave(switch, reasons[0])
            if collective.tensor is None or len(collective.blocks):
                return False
        self._finish_on_peers(collective, statements)
        return True

    def _leave(self, switch: SwitchPath, reason: str) -> None:
        _, self._bytes, _, self._retransmits = self.counters()
        self._switch, self._left = None, (switch.plan.version, reason)
        self._plans.abandon(switch.plan.version, reason)
        if reason.startswith(_REVOKED):
            return  # new leases may be here already; if not, the next attempt says why
        self._take("peer", reason)
        if not switch.proven:
            self._next_try = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)

    def _objection(self, version: int) -> str | None:
        if self._failover.given_up[0] == version:
            return self._failover.given_up[1]
        plan = self._plans.plan
        return None if plan.version == version else f"{_REVOKED}: {plan.reason}"

    def _take(self, path: messages.Path, reason: str) -> None:
        if path != self.path:
            self._announce(path, reason)
            self.path, self.reason = path, reason

    def _finish_on_peers(self, collective: Collective, statements: list[Statement]) -> None:
        if collective.tensor is None:
            collective.gathered = b"".join(said.body for said in statements)
        else:
            self._sum(collective, Kind.REST, collective.blocks, collective.progress)

    def _sum(
        self, collective: Collective, kind: Kind, blocks: Blocks, progress: Callable[[Tensor], None]
    ) -> None:
        assert collective.tensor is not None
        collective.wait_for_input(blocks, self._detector.check)
        tag = Tag(kind, collective.number, collective.attempt)
        PeerSum(self._layout, self._mesh, tag, collective.tensor).run(blocks, progress)
