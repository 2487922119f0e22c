"""Keeps a group on the switch path or the peer path, the same one on every host.

The engine needs no help while all goes well. When a plan comes or goes, a switch fails or something
arrives damaged, the hosts regroup. They use a plan if all of them offer the same one.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence

from controlplane.api import controller_pb2 as pb
from hostagent.collectives.comparison import Comparison
from hostagent.collectives.meter import Meter
from hostagent.collectives.regroup import Fault, Group, Objection, Opinion, Regrouping, Statement
from hostagent.collectives.routes import Route
from hostagent.collectives.watch import DamageRecord, SwitchWatch
from hostagent.control.plans import PlanWatcher
from hostagent.group.journal import Gate, Trouble
from hostagent.group.layout import GroupError
from hostagent.group.requests import Contribution
from hostagent.ipc.request import Path

# Trying a switch that does not work costs a stall, so the pauses between tries grow.
PAUSES = {Fault.BROKEN: (1.0, 16.0), Fault.UNFIT: (60.0, 960.0)}
# How long a collective waits for a plan. When slots are shared out anew, the hosts get theirs a
# moment apart.
_RENEWAL_SECONDS, _INSISTING_SECONDS = 0.1, 2.0
_SCORE_TO_MOVE, _SCORE_TO_RAISE = 8, 64  # of damage
_APART_SECONDS = 2.0  # for which messages keep to one tree each, after damage has come again
_FIRST_SLOW_CHECK, _LONGEST_SLOW_CHECK = 5.0, 160.0  # seconds between two, beside a late rank
_SIDES_SECONDS = 1.0  # for the last ranks to call, so that the error shows every side
_EXPLAINING_SECONDS = 2.0  # for the failure detector to say why a connection has broken
_ENDING_SECONDS = 10.0  # for which a regrouping is waited for in a group that is ending


class Paths:
    """It belongs to the group's thread. Others may call `tick`, `leased` and `why_no_switch`, and
    read `path` and `reason`."""

    def __init__(
        self,
        group: Group,
        plans: PlanWatcher,
        announce: Callable[[Path, str], None],
        ending: Callable[[], None],
        insists: bool = False,
    ) -> None:
        """`announce` hears of each path that it takes, with the reason, and `ending` of the group's
        end, perhaps twice. One that `insists` on the switch ends rather than take the peer path."""
        self._group, self._plans, self._insists = group, plans, insists
        self._announce, self._ending = announce, ending
        self._requests, self._journal = group.requests, group.requests.journal
        self._regrouping, self._damage = Regrouping(group, self._check), DamageRecord()
        self._meter = Meter(self._journal, plans.report_rates) if group.layout.index == 0 else None
        self._comparison = None
        if self._meter is not None and not insists:
            self._comparison = Comparison(self._journal, self._meter, plans.report_rates)
        self._route = self._route_for(None)
        self._watch = SwitchWatch(group, self._route)
        self._said = Opinion()  # in the last regrouping
        self._regrouped_at = 0.0
        self._apart = self._on_spare = False

        self._left, self._left_why = 0, ""  # the version of the last plan that the hosts left
        self._pause, self._next_try = 0.0, 0.0
        self._next_try_number = 0  # a collective that has suffered from a plan tries no other
        self._slow_gap, self._next_slow_check = _FIRST_SLOW_CHECK, 0.0
        self._patience: float | None = None  # while the gate is shut, for want of a plan
        self._waiting_since: float | None = None  # of a collective, at that gate
        self._disagreeing_since: float | None = None
        self.path, self.reason = Path.NONE, ""

    def serve(self) -> None:
        """Look after the ranks' collectives until the group ends, which raises GroupError."""
        while True:
            # Whatever changes one of the facts below also interrupts the wait that follows them.
            self._group.detector.check()
            self._requests.require_sound()
            if self._journal.trouble == Trouble.LINK:
                self._explain_broken_link()
            objection = self._watch.objection(self._calling())
            if self._comparison is not None:
                objection = objection or self._comparison.objection()
            if objection or self._must_regroup():
                self._regroup(objection)
                continue
            self._follow_engine()
            self._requests.serve(self._open_gate())

    def linger(self) -> None:
        """The group has ended here. Give slower hosts the totals that they still lack."""
        with contextlib.suppress(GroupError):
            while not self._group.detector.done:
                if self._regrouping.called:
                    self._regroup(None)
                else:
                    self._journal.wait(None)

    def tick(self) -> None:
        """Call it a few times a second while the group is active."""
        self._journal.native.damaged_frames = self._group.detector.mesh.damaged
        if self._route.trees or self._offer() != self._said.offer:
            self._requests.interrupt()

    def leased(self) -> bool:
        """Whether this host has a plan that it would use."""
        due = time.monotonic() >= self._next_try and self._requests.number >= self._next_try_number
        return due and self._plans.plan.version > self._left

    def why_no_switch(self) -> str:
        plan = self._plans.plan
        if not plan.trees:
            return plan.reason
        return self._left_why or "another host has no leases"

    def _offer(self) -> int:
        version = self._plans.plan.version
        return version if version > self._left and self.leased() else 0

    def _calling(self) -> bool:
        return any(given != Contribution.NONE for given in self._requests.contributions().values())

    def _must_regroup(self) -> bool:
        now = time.monotonic()
        if self._group.layout.index == 0:
            if self._apart and now > self._regrouped_at + _APART_SECONDS:
                return True
            if now > self._next_slow_check and self._watch.slow():
                self._next_slow_check = now + self._slow_gap
                self._slow_gap = min(2 * self._slow_gap, _LONGEST_SLOW_CHECK)
                return True
        return (
            self._regrouping.called
            or not self._regrouping.epoch
            or self._journal.trouble != Trouble.NONE
            or self._offer() != self._said.offer
            or self._group.detector.mesh.detoured() != self._said.detoured
        )

    def _regroup(self, objection: Objection | None) -> None:
        self._regrouped_at = time.monotonic()
        self._regrouping.halt()
        if self._group.detector.ended is None:
            self._requests.require_sound()
        plan, offer = self._plans.plan, self._offer()
        self._said = Opinion(
            offer=offer if offer == plan.version else 0,
            objection=objection or self._watch.objection(calling=False),
            damage=self._watch.damage(),
            slow=self._watch.slow(),
            detoured=self._group.detector.mesh.detoured(),
        )
        statements = self._regrouping.confer(self._said)
        if agreed := self._agree(statements):
            self._damage.add(statements)
        self._judge_peers(statements)

        offers = {said.opinion.offer for said in statements}
        if self._route.trees and (verdict := self._verdict(statements, offers, agreed)):
            self._leave(verdict)
        adopts = len(offers) == 1 and self._said.offer > self._left
        if not adopts or plan.version != self._route.version:
            self._route = self._route_for(plan if adopts else None)
            if self._meter is not None:
                self._meter.follow(self._route)
            if self._comparison is not None:
                self._comparison.follow(self._route)
        damaged = any(said.trouble == Trouble.SLOTS for said in statements)
        self._apart = damaged and self._damage.scores[Trouble.SLOTS] > 1 < len(self._route.trees)
        self._regrouping.begin_epoch(statements, self._route, self._apart, self._on_spare)
        self._watch = SwitchWatch(self._group, self._route)
        if self._group.detector.ended is None:
            self._set_gate(coming=any(offers))

    def _route_for(self, plan: pb.Plan | None) -> Route:
        hosts, window = len(self._group.layout.hosts), self._journal.largest_window
        try:
            return Route(plan, hosts, window, self._insists)
        except ValueError as error:
            raise GroupError(f"the controller's plan is unusable: {error}") from None

    def _agree(self, statements: Sequence[Statement]) -> bool:
        """Whether the hosts that are in the same collective have called the same."""
        layout, number = self._group.layout, max(said.number for said in statements)
        sides = [
            (ranks, said.description)
            for ranks, said in zip(layout.ranks, statements, strict=True)
            if said.number == number and said.description is not None
        ]
        try:
            layout.require_agreement(sides)
        except GroupError as error:
            self._disagreeing_since = self._disagreeing_since or time.monotonic()
            waited = time.monotonic() - self._disagreeing_since
            if len(sides) == len(statements) or waited > _SIDES_SECONDS:
                self._group.detector.stop(str(error), at=number)
            else:
                time.sleep(_SIDES_SECONDS / 50)
            return False
        return True

    def _judge_peers(self, statements: Sequence[Statement]) -> None:
        """Damage that goes on among the hosts moves them to their spare route, or ends all."""
        layout, score = self._group.layout, self._damage.scores[Trouble.PEERS]
        seen = [
            (h, said.culprit) for h, said in enumerate(statements) if said.trouble == Trouble.PEERS
        ]
        if not seen or score <= _SCORE_TO_MOVE:
            return
        host, source = seen[0]
        origin = f" from {layout.hosts[source].name}" if source < len(layout.hosts) else ""
        text = f"sums{origin} keep arriving damaged at {layout.hosts[host].name}"
        if score > _SCORE_TO_RAISE:
            advice = "check the hosts' memory, and the cards, cables and switches between them"
            self._group.detector.stop(f"{text}; {advice}", at=self._requests.number)
        elif not self._on_spare and all(len(each.ends) > 1 for each in layout.hosts):
            self._on_spare = True
            self._announce(Path.PEER, f"{text}, so the hosts use their second network")

    def _verdict(
        self, statements: Sequence[Statement], offers: set[int], agreed: bool
    ) -> Objection | None:
        """Why the hosts give their plan up, if they do. Ranks that disagree get no results."""
        opinions = [said.opinion for said in statements]
        if offers != {self._route.version}:
            text = f"the controller took the leases back: {self._plans.plan.reason}"
            return Objection(fault=Fault.REVOKED, text=text)
        reasons = [each.objection for each in opinions]
        if self._damage.scores[Trouble.SLOTS] > _SCORE_TO_MOVE:
            damage = [each.damage for each in opinions if each.damage]
            reasons += sorted(damage, key=lambda each: not each.culprits)
        if all(each.slow for each in opinions):
            reasons.append(opinions[0].slow)
        return next(filter(None, reasons), None) if agreed else None

    def _leave(self, objection: Objection) -> None:
        self._left, self._left_why = self._route.version, objection.text
        self._damage.scores[Trouble.SLOTS] = 0
        self._plans.abandon(self._left, objection.text, objection.culprits)
        if objection.fault == Fault.REVOKED:
            return  # new leases may be here already
        if objection.fault == Fault.BROKEN:
            self._plans.suspect(self._route.trees)
        # The controller takes a server that is to blame out of the next plan.
        first, longest = PAUSES[Fault.BROKEN if objection.culprits else objection.fault]
        worked = self.path == Path.SWITCH and objection.fault == Fault.BROKEN
        self._pause = first if worked else min(max(2 * self._pause, first), longest)
        self._next_try = time.monotonic() + self._pause
        self._next_try_number = self._requests.number + self._calling()
        self._said = self._said.model_copy(update={"offer": 0})
        self._take(Path.PEER, objection.text)

    def _set_gate(self, coming: bool) -> None:
        """A group that is idle says nothing of the peer path until a collective takes it."""
        if self._route.trees or self.path == Path.PEER:
            self._patience = self._waiting_since = None
            self._journal.resume(Gate.OPEN)
        else:
            renewal = _RENEWAL_SECONDS if coming and self.path == Path.SWITCH else 0.0
            self._patience = _INSISTING_SECONDS if self._insists else renewal
            self._journal.resume(Gate.GUARDED)

    def _open_gate(self) -> float | None:
        """Let a collective that has waited enough take the peer path. Else return the rest."""
        if self._patience is None or not self._calling():
            return None
        self._waiting_since = self._waiting_since or time.monotonic()
        if (left := self._waiting_since + self._patience - time.monotonic()) > 0:
            return left
        self._take(Path.PEER, self.why_no_switch())
        self._set_gate(coming=False)
        return None

    def _follow_engine(self) -> None:
        self._journal.native.ring_rate = int(self._plans.plan.ring_rate / 8)
        if self._route.trees and self._journal.statistics.proven == self._regrouping.epoch:
            self._take(Path.SWITCH, self._plans.plan.reason)
        if self._meter is not None:
            self._meter.look()
        if self._comparison is not None:
            self._comparison.look()

    def _take(self, path: Path, reason: str) -> None:
        if path == Path.PEER and self._insists:
            raise GroupError(f"SWITCHSUM_PATH is switch, but the job cannot use one: {reason}")
        if path != self.path:
            self._announce(path, reason)
            self.path, self.reason = path, reason

    def _explain_broken_link(self) -> None:
        deadline = time.monotonic() + _EXPLAINING_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            self._journal.wait(left)
            self._group.detector.check()
        layout = self._group.layout
        name = layout.name(layout.ranks[self._journal.native.culprit])
        raise GroupError(f"the connection for sums between {layout.here} and {name} has broken")

    def _check(self) -> None:
        """While this host waits for the others in a regrouping."""
        detector = self._group.detector
        if detector.ended is not None:
            self._ending()
        since = max(self._regrouped_at, detector.steady_since)
        overdue = time.monotonic() > since + _ENDING_SECONDS
        if detector.end is not None and (detector.done or overdue):
            raise GroupError(detector.end.text)
