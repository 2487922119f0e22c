"""Forms this host's opinion of the switches that its group uses: silent, slow or damaging."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterable, Sequence

from controlplane.api import controller_pb2 as pb
from hostagent.collectives.regroup import Fault, Group, Objection, Statement
from hostagent.collectives.routes import Route
from hostagent.group.journal import Trouble

STALL_SECONDS = 1.0  # without a result, while every rank has given its part
_LATE_SECONDS = 1.0  # for which every result has been slow to come
_SOUND_MESSAGES = 8  # make up for one that was damaged


class SwitchWatch:
    """For one epoch."""

    def __init__(self, group: Group, route: Route) -> None:
        self._group, self._route, self._journal = group, route, group.requests.journal
        self._quiet_since = self._looked = time.monotonic()

    def objection(self, calling: bool) -> Objection | None:
        """`calling` says whether a local rank is in a collective. Call it often meanwhile."""
        if self._journal.trouble == Trouble.WORN:
            return Objection(fault=Fault.BROKEN, text="the lease's round numbers are used up")
        now, before = time.monotonic(), self._looked
        self._looked, trees = now, self._awaited() if calling else []
        if not trees or self._group.detector.absent() or now - before > STALL_SECONDS:
            self._quiet_since = now
        if now - max(self._quiet_since, self._group.requests.moved_at) <= STALL_SECONDS:
            return None
        text = (
            f"{self._group.layout.here} has had no result from {self._name(trees)} for "
            f"{STALL_SECONDS:g} s, though every rank has sent its part"
        )
        if (error := self._journal.statistics.error) == errno.EMSGSIZE:
            text += " (large packets vanish, as they exceed the MTU of its interface)"
        elif error:
            text += f" (sending fails: {os.strerror(error)})"
        return self._blame(Fault.BROKEN, text, trees)

    def damage(self) -> Objection | None:
        """With the engine halted."""
        if self._journal.trouble != Trouble.SLOTS:
            return None
        culprit, trees = self._journal.native.culprit, self._route.trees
        blamed = trees[culprit : culprit + 1]
        text = (
            f"sums through {self._name(blamed or trees)} keep arriving damaged; check "
            "it, and the cables and network cards between it and the hosts"
        )
        return self._blame(Fault.UNFIT, text, blamed)

    def slow(self) -> Objection | None:
        """A late rank makes results slow too, but not for its own host."""
        statistics = self._journal.statistics
        since = statistics.late_since
        if not self._route.trees or not since or statistics.late_at < since + 1e9 * _LATE_SECONDS:
            return None
        trees, late = self._route.trees, self._awaited()
        # Some servers of several are to blame if only they owe results.
        if not {tree.address for tree in late} < {tree.address for tree in trees}:
            late = []
        text = f"packets through {self._name(late or trees)} take too long, on every host"
        return self._blame(Fault.UNFIT, text, late)

    def _awaited(self) -> list[pb.Tree]:
        counted = self._journal.native.trees
        return [tree for index, tree in enumerate(self._route.trees) if counted[index].awaited]

    def _name(self, trees: Iterable[pb.Tree]) -> str:
        kind = "server" if self._route.on_servers else "switch"
        return f"{kind} {', '.join(sorted({tree.switch for tree in trees}))}"

    def _blame(self, fault: Fault, text: str, trees: Iterable[pb.Tree]) -> Objection:
        culprits = sorted({tree.address for tree in trees if self._route.on_servers})
        return Objection(fault=fault, text=text, culprits=culprits)


class DamageRecord:
    """Tells damage that goes on from a mishap. All hosts keep the same, from the statements."""

    def __init__(self) -> None:
        self._sound = {Trouble.SLOTS: 0, Trouble.PEERS: 0}
        self.scores = {Trouble.SLOTS: 0.0, Trouble.PEERS: 0.0}
        """By path: one more for each damage, and one less for each few sound messages."""

    def add(self, statements: Sequence[Statement]) -> None:
        seen = {said.trouble for said in statements}
        sound = {
            Trouble.SLOTS: min(said.sound for said in statements),
            Trouble.PEERS: max(said.used for said in statements),
        }
        for path, score in self.scores.items():
            forgiven = (sound[path] - self._sound[path]) / _SOUND_MESSAGES
            self.scores[path] = max(score - forgiven, 0) + (path in seen)
        self._sound = sound
