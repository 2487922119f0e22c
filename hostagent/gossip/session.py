"""The ranks of this host that train one model, and their dealings with the other hosts."""

from __future__ import annotations

import functools
import json
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from controlplane.api import controller_pb2 as pb
from hostagent.collectives.paths import Paths
from hostagent.collectives.tensor import Bytes
from hostagent.control.plans import PlanWatcher
from hostagent.gossip.exchange import Answerer, Caller, Trader, Values
from hostagent.gossip.resync import ResyncCoordinator, Standing
from hostagent.group.detector import FailureDetector
from hostagent.group.layout import Layout
from hostagent.ipc.connection import RankConnection
from hostagent.ipc.model import Copy
from hostagent.ipc.signals import Attach, Signal, Word
from hostagent.transport.connection import Tag
from hostagent.transport.mesh import Kind

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_PUBLISH_SECONDS = 1.0
_COORDINATOR = 0  # its host


def route(tag: Tag) -> tuple[int, int, int]:
    """The model, and the ranks that a message goes to and comes from."""
    return tag.collective >> 32, tag.collective >> 16 & 0xFFFF, tag.collective & 0xFFFF


@dataclass
class Member:
    link: RankConnection
    copy: Copy
    trader: Trader
    phase: int = 0  # while it gossips
    arrived: int = 0
    finished: bool = False


class GossipSession:
    def __init__(
        self,
        attach: Attach,
        layout: Layout,
        detector: FailureDetector,
        paths: Paths,
        plans: PlanWatcher,
    ) -> None:
        self._model, self._timeout = attach.model, attach.timeout
        self._layout, self._detector = layout, detector
        self._paths, self._plans = paths, plans
        self._coordinator = ResyncCoordinator(layout.world, attach.longest_wait, layout.name)
        self._heard: dict[int, Standing] = {}
        self._gossiping, self._published = False, 0.0
        self._wake, self._closed = threading.Event(), False
        self._reporting = threading.Lock()  # so that no thread writes an older byte count
        self.members: dict[int, Member] = {}
        self._start(self._tick)

    def admit(self, rank: int, link: RankConnection, copy: Copy) -> Member:
        post = functools.partial(self._post, rank, copy)
        trader = (Answerer if rank % 2 else Caller)(rank, self._layout.world, copy, post)
        member = self.members[rank] = Member(link, copy, trader)
        self._refresh(member)
        self._start(trader.run)
        return member

    def dismiss(self, rank: int) -> None:
        self.members.pop(rank).trader.close()
        if not self.members:
            self._closed = True
            self._wake.set()
        if rank == 0 and self._gossiping:
            self._set_path(False)

    def obey(self, rank: int, signal: Signal) -> None:
        """Do what a rank says. Raises ValueError."""
        member, why = self.members[rank], ""
        match signal.word:
            case Word.STEPPED:
                return member.trader.wish()
            case Word.ARRIVED:
                member.arrived = signal.number
                return self._wake.set()
            case Word.FINISHED:
                member.finished = True
                return self._wake.set()
            case Word.BEGIN:
                member.trader.begin(signal.phase, signal.number)
                member.phase, member.arrived, member.finished = signal.phase, 0, False
            case Word.PAUSE:
                member.phase = 0
                member.trader.pause()
            case Word.PATH:
                why = self._paths.why_no_switch()
                if rank == 0:
                    self._set_path(bool(signal.number))
            case _:
                raise ValueError("a message came out of turn")
        self._refresh(member)
        member.link.send(Signal(Word.OK, text=why).pack())

    def deliver(self, tag: Tag, body: Bytes) -> None:
        """Take a message from any host. It never waits."""
        _, rank, source = route(tag)
        if tag.kind == Kind.STANDINGS:
            for row in json.loads(body.tobytes()):
                standing = self._heard[row[0]] = Standing(*row[1:])
                if standing.arrived and self._layout.host_of(row[0]) != _COORDINATOR:
                    self._wake.set()
        elif tag.kind == Kind.VERDICT:
            for member in list(self.members.values()):
                if not member.finished:
                    member.link.send(body.tobytes(), optional=True)
        elif (addressee := self.members.get(rank)) is not None:
            addressee.trader.deliver(tag.kind, source, tag.attempt, body.view(np.float32))

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                log.exception("gossip failed")
                self._detector.stop(f"the agent on {self._layout.here} failed: {error!r}")

        threading.Thread(target=guarded, daemon=True).start()

    def _post(
        self, source: int, copy: Copy, kind: Kind, rank: int, number: int, body: Values
    ) -> None:
        tag = Tag(kind, self._model << 32 | rank << 16 | source, number)
        self._send(self._layout.host_of(rank), tag, body.view(np.uint8))
        self._report_bytes(copy)

    def _send(self, host: int, tag: Tag, body: Bytes) -> None:
        if host == self._layout.index:
            self.deliver(tag, body)
        else:
            self._detector.mesh.gossip(host, tag, body, wait=tag.kind in (Kind.OFFER, Kind.ANSWER))

    def _tell(self, host: int, kind: Kind, message: bytes) -> None:
        self._send(host, Tag(kind, self._model << 32), np.frombuffer(message, np.uint8))

    def _refresh(self, member: Member) -> None:
        board = member.copy.board
        board.ticks += 1
        board.leased = self._paths.leased()
        self._report_bytes(member.copy)

    def _report_bytes(self, copy: Copy) -> None:
        with self._reporting:
            copy.board.sent = self._detector.mesh.gossiped

    def _tick(self) -> None:
        while not self._closed:
            self._wake.wait(_TICK_SECONDS)
            self._wake.clear()
            members, now = dict(self.members), time.monotonic()
            if (end := self._detector.end) is not None and end.at <= self._detector.collective:
                for member in members.values():
                    member.link.send(Signal(Word.ENDED, text=end.cause).pack(), optional=True)
                    member.trader.close()
                    member.link.stop_reading()
                return
            for member in members.values():
                self._refresh(member)
            if rows := [(r, *_standing(m, now)) for r, m in members.items() if m.phase]:
                self._tell(_COORDINATOR, Kind.STANDINGS, json.dumps(rows).encode())
                if self._layout.index == _COORDINATOR:
                    self._officiate(now)
            if self._gossiping and now > self._published + _PUBLISH_SECONDS:
                self._set_path(True)

    def _officiate(self, now: float) -> None:
        coordinator = self._coordinator
        coordinator.standings = dict(self._heard)
        if (verdict := coordinator.decide(now)) is not None:
            for host in range(len(self._layout.hosts)):
                self._tell(host, Kind.VERDICT, verdict.pack())
        if stuck := coordinator.stuck(self._timeout):
            self._detector.stop(
                f"{self._layout.name(stuck)} took no step for {self._timeout:g} s while the others "
                "waited at the end of model.join(); the process is stuck or slow"
            )

    def _set_path(self, gossiping: bool) -> None:
        self._gossiping, self._published = gossiping, time.monotonic()
        distance = max((standing.distance for standing in list(self._heard.values())), default=0.0)
        reason = self._coordinator.obstacle or self._paths.why_no_switch()
        self._plans.publish(pb.Gossip(reason=reason, distance=distance) if gossiping else None)


def _standing(member: Member, now: float) -> Standing:
    board = member.copy.board
    return Standing(
        member.phase,
        board.step,
        board.pace,
        now - board.stepped_at,
        member.arrived,
        member.finished,
        bool(board.leased),
        board.distance,
    )
