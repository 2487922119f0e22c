"""Takes each collective down the switch path or the peer path, the same one on every host.

Hosts without a plan open each collective with a statement to all, which names the plan that they
have been offered. When all name the same, they adopt it at once. They leave it in a failover.
A new plan thus takes effect at the same block of the same collective everywhere.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from hostagent.collectives import kinds
from hostagent.collectives.collective import Collective, Fault, Group, Objection, Statement, compare
from hostagent.collectives.failover import Failover
from hostagent.collectives.meter import Meter
from hostagent.collectives.switched import PlanFailed, SwitchPath
from hostagent.control.plans import PlanWatcher
from hostagent.group.layout import GroupError
from hostagent.ipc.request import Path
from hostagent.transport.mesh import Kind

# Trying a switch that takes leases but no packets costs a stall, so tries get rarer.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 16.0
# When slots are shared out anew, the hosts get their plans a moment apart.
_INSISTING_TRIES, _RENEWAL_TRIES, _TRY_SECONDS = 200, 10, 0.01


class Paths:
    """It belongs to the group's thread. Others may read `reason`, `leased` and `why_no_switch`."""

    def __init__(
        self,
        group: Group,
        plans: PlanWatcher,
        udp: socket.socket,
        announce: Callable[[Path, str], None],
        insists: bool = False,
    ) -> None:
        """`announce` hears of each change of path, with the reason. A group that `insists` on the
        switch ends rather than take the peer path."""
        self._insists = insists
        self._group, self._plans, self._udp, self._announce = group, plans, udp, announce
        self._requests, self._mesh = group.requests, group.detector.mesh
        self._failover = Failover(group)
        self._helper = ThreadPoolExecutor(1, "peer share")
        self._meter = Meter(self._mesh, plans.report_rates) if group.layout.index == 0 else None
        self._switch: SwitchPath | None = None
        self._left = Objection()  # to the last plan that the hosts left
        self._pause, self._next_try = _FIRST_PAUSE_SECONDS, 0.0
        self.reason = ""  # for the path that the group is on

    def serve(self) -> None:
        """Run the ranks' collectives until the group ends, which raises GroupError."""
        requests, detector = self._requests, self._group.detector
        while True:
            # Whatever changes one of the facts below also interrupts the wait that follows them.
            called = self._failover.answer_callers()
            detector.check()
            switch = self._switch
            calm = not called and detector.end is None and requests.path == Path.SWITCH
            if calm and switch is not None and not self._objection(switch.plan.version):
                event = switch.serve()
            else:
                event = requests.take()
            if (native := requests.current(event)) is not None:
                self._run(collective := kinds.view(self._group, native))
                requests.native.peer_bytes = self._mesh.sent
                requests.finish()
                self._mesh.forget(collective.number)

    def leased(self) -> bool:
        """Whether this host has a plan that it would use."""
        return self._plans.plan.version > self._left.version and time.monotonic() >= self._next_try

    def why_no_switch(self) -> str:
        plan = self._plans.plan
        if not plan.trees:
            return plan.reason
        return self._left.text or "another host has no leases"

    def close(self) -> None:
        self._helper.shutdown()

    def _run(self, collective: Collective) -> None:
        patience, left = _INSISTING_TRIES if self._insists else _RENEWAL_TRIES, self._left
        while True:
            if self._switch is None:
                statements = self._open(collective)
                revoked = self._left is not left and self._left.fault == Fault.REVOKED
                coming = self._insists or (revoked and any(said.version for said in statements))
                if self._switch is None and coming and patience:
                    patience -= 1
                    time.sleep(_TRY_SECONDS)
                elif self._switch is None:
                    self._take(Path.PEER, self.why_no_switch())
                    return collective.finish_on_peers(statements)
            if self._switch is not None and self._attempt(collective, self._switch):
                return None
            collective.retry()

    def _open(self, collective: Collective) -> list[Statement]:
        """Exchange statements, and adopt the plan that all of them name."""
        plan, layout = self._plans.plan, self._group.layout
        usable = plan.version > self._left.version and self.leased()
        own = Statement(collective.description, plan.version * usable, body=collective.offer())
        answers = self._mesh.exchange(collective.tag(Kind.OPEN), own.pack())
        theirs = {host: Statement.unpack(answer) for host, answer in answers.items()}
        statements = compare(layout, {**theirs, layout.index: own})
        if own.version and all(said.version == own.version for said in statements):
            try:
                self._switch = SwitchPath(
                    plan, self._udp, self._group, self._objection, self._insists, self._meter
                )
            except ValueError as error:
                raise GroupError(f"the controller's plan is unusable: {error}") from None
        return statements

    def _attempt(self, collective: Collective, switch: SwitchPath) -> bool:
        """Go through the switches. Return False if that leaves something for another attempt."""
        beside = switch.divide(collective, self._plans.plan.ring_rate)
        share = self._helper.submit(beside) if beside else None
        finished, objection = False, Objection()
        try:
            finished = switch.run()
            self._take(Path.SWITCH, switch.plan.reason)
            self._pause = _FIRST_PAUSE_SECONDS
        except PlanFailed as failure:
            objection = failure.objection
        statements = None if finished else self._failover.call(collective, objection)
        unfinished = statements is not None and collective.pool(statements)
        if share is not None:
            share.result()
        switch.conclude()
        if statements is None:
            return True  # if the plan has failed, the next collective finds all hosts knowing it
        if objections := [said.objection for said in statements if said.version]:
            self._leave(switch, objections[0])
            if unfinished:
                return False
        collective.finish_on_peers(statements)
        return True

    def _leave(self, switch: SwitchPath, objection: Objection) -> None:
        self._switch, self._left = None, objection._replace(version=switch.plan.version)
        self._plans.abandon(switch.plan.version, objection.text, switch.silent)
        if objection.fault == Fault.REVOKED:
            return  # new leases may be here already; if not, the next attempt says why
        self._take(Path.PEER, objection.text)
        if not switch.proven:
            self._next_try = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)

    def _objection(self, version: int) -> Objection | None:
        if (given_up := self._failover.given_up).version == version:
            return given_up
        if (plan := self._plans.plan).version == version:
            return None
        text = f"the controller took the leases back: {plan.reason}"
        return Objection(version, Fault.REVOKED, text)

    def _take(self, path: Path, reason: str) -> None:
        if path == Path.PEER and self._insists:
            raise GroupError(f"SWITCHSUM_PATH is switch, but the job cannot use one: {reason}")
        if path != self._requests.path:
            self._announce(path, reason)
            self._requests.native.path, self.reason = path, reason
