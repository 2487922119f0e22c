"""Takes all hosts of a group from one epoch to the next.

Any host may call a regrouping, and every agent takes part, whatever its ranks are doing. Each
halts its engine and tells all others what it has. So all draw the same conclusions: a total that
any host has is copied to those that lack it, and every other message starts again, on a route that
the caller picks from the same statements.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from hostagent.collectives.keys import KeyExchange
from hostagent.collectives.routes import Route
from hostagent.engine._native import lib
from hostagent.group.detector import FailureDetector
from hostagent.group.journal import Holding, Trouble
from hostagent.group.layout import Layout
from hostagent.group.requests import RequestQueue
from hostagent.transport.connection import Bytes, Tag
from hostagent.transport.mesh import Check, Kind


@dataclass(frozen=True)
class Group:
    """The parts of a process group that its collectives need."""

    layout: Layout
    requests: RequestQueue
    detector: FailureDetector
    keys: KeyExchange | None  # None if switches are to see the values


class Fault(enum.IntEnum):
    """Why the hosts give a plan up."""

    REVOKED = 1  # the controller has replaced it
    BROKEN = 2  # it returns nothing, or is used up
    UNFIT = 3  # it works, but too slowly, or with damage that goes on


class Objection(BaseModel, frozen=True):
    fault: Fault
    text: str
    culprits: list[str] = []  # the addresses of the servers that are to blame


class Opinion(BaseModel, frozen=True):
    """What a host thinks of the way that the group is on."""

    offer: int = 0  # the version of the plan that it would use
    objection: Objection | None = None  # on which all give the plan up
    damage: Objection | None = None  # seen on the slots, on which they do if it goes on
    slow: Objection | None = None  # on which they do if all hosts say so
    detoured: list[int] = []  # the hosts that it reaches only by the spare route


class Statement(BaseModel, frozen=True):
    opinion: Opinion
    trouble: Trouble
    culprit: int
    number: int  # of its current collective
    description: str | None  # of that, once a rank has called it
    begun: int
    used: int
    sound: int  # messages through the slots
    totals: dict[int, Holding]
    round: int
    written: list[tuple[int, int]]
    public_key: str  # if it would use a plan, and the group has no key yet


class Regrouping:
    """It belongs to the group's thread. Calls are noted on the event loop."""

    def __init__(self, group: Group, check: Check) -> None:
        """`check` raises when waiting for other hosts has become pointless."""
        self._group, self._check = group, check
        self._journal, self._mesh = group.requests.journal, group.detector.mesh
        self.epoch = self._called = 0
        self._version = 0  # of the route's plan
        self._mesh.handlers[Kind.STATEMENT] = self._on_call

    @property
    def called(self) -> bool:
        """Whether another host waits for this one's statement."""
        return self._called > self.epoch

    def halt(self) -> None:
        """A rank that has died, or stands still, cannot stop its engine. The group then ends."""
        while not self._journal.halt() and self._group.detector.ended is None:
            pass

    def confer(self, opinion: Opinion) -> list[Statement]:
        """After `halt`: return every host's statement, and copy the totals that some lack."""
        self.epoch += 1
        own, tag = self._statement(opinion), Tag(Kind.STATEMENT, self.epoch)
        heard = self._mesh.exchange(tag, own.model_dump_json().encode(), self._check)
        by_host = {h: Statement.model_validate_json(body.tobytes()) for h, body in heard.items()}
        statements = [by_host.get(host, own) for host in range(len(by_host) + 1)]
        self._copy(statements)
        self._share_key(statements)
        self._mesh.forget(self.epoch + 1)
        return statements

    def begin_epoch(
        self, statements: Sequence[Statement], route: Route, apart: bool, spare: bool
    ) -> None:
        """With `spare`, hosts that have a spare route take it. The gate stays shut."""
        native, here = self._journal.native, self._group.layout.index
        written = native.route
        route.write(written)
        written.in_clear = (keys := self._group.keys) is None
        if keys is not None and route.trees:
            written.key[0 : lib.KEY_BYTES] = keys.key
        # Packets of the last epoch may still be on their way, and must lose against the new ones.
        same = route.version == self._version
        written.round = max(said.round for said in statements) + 2 if same and route.trees else 0
        self._version, written.apart = route.version, apart
        if (begun := max(said.begun for said in statements)) > written.later_from:
            written.earlier, written.later_from = written.later, begun
        written.later = route.shape
        detoured = statements[here].opinion.detoured
        for host, said in enumerate(statements):
            written.stale[host] = said.written[here]
            wanted = spare or host in detoured or here in said.opinion.detoured
            written.link[host] = wanted and self._group.requests.has_spare(host)
        statistics = self._journal.statistics
        statistics.round, statistics.late_since, statistics.error = written.round, 0, 0
        written.epoch, native.trouble = self.epoch, Trouble.NONE

    def _statement(self, opinion: Opinion) -> Statement:
        requests, native, keys = self._group.requests, self._journal.native, self._group.keys
        return Statement(
            opinion=opinion,
            trouble=native.trouble,
            culprit=native.culprit,
            number=native.number,
            description=requests.unproven_description(),
            begun=native.begun,
            used=native.used,
            sound=native.statistics.sound,
            totals=self._journal.totals(),
            round=native.statistics.round,
            written=[tuple(row) for row in native.written[0 : len(self._group.layout.hosts)]],
            public_key=keys.public.hex() if keys and opinion.offer and not keys.key else "",
        )

    def _share_key(self, statements: Sequence[Statement]) -> None:
        keys, tag = self._group.keys, Tag(Kind.KEY, self.epoch)
        if keys is None or not all(said.public_key for said in statements):
            return
        if self._group.layout.index > 0:
            keys.take(self._mesh.receive(0, tag, self._check).tobytes())
            return
        for host, said in enumerate(statements):
            dealt = keys.deal(bytes.fromhex(said.public_key))
            if host > 0:
                self._mesh.send(host, tag, dealt)

    def _copy(self, statements: Sequence[Statement]) -> None:
        here, tag = self._group.layout.index, Tag(Kind.COPY, self.epoch)
        first, awaited = min(said.used for said in statements), []
        for number in sorted({n for said in statements for n in said.totals if n >= first}):
            kept = [said.totals.get(number, Holding.NOTHING) for said in statements]
            best = max(kept)
            sources = [host for host, holding in enumerate(kept) if holding == best]
            for host, said in enumerate(statements):
                if number < said.used or number in said.totals:
                    continue
                if (source := sources[(number + host) % len(sources)]) == here:
                    self._mesh.send(host, tag, copy := self._journal.read(number))
                    self._journal.native.copied_bytes += len(copy)
                elif host == here:
                    awaited.append((number, source))
        for number, source in awaited:
            self._journal.write(number, self._mesh.receive(source, tag, self._check).data)

    def _on_call(self, host: int, tag: Tag, body: Bytes) -> bool:
        if tag.collective > self._called:
            self._called = tag.collective
            self._group.requests.interrupt()
        return False
