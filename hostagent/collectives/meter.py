"""Measures, from a group's own sums, how fast its aggregation servers and its hosts' links are.

A server's rate shows only while the peer path leaves the hosts' links alone. So for a *trial*, the
first host holds the peer path back for a moment. A ring cannot turn without it, so the other hosts
need not know. The hosts' rate is what both paths carry after that.
"""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from controlplane.api import controller_pb2 as pb
from hostagent.engine.engine import Engine, Progress
from hostagent.transport.mesh import Mesh
from p4src.protocol import BLOCK_BYTES

LARGE_BLOCKS = 64  # a shorter sum shows delays, and no rates
UNPACED_SUMS = 2  # the first large ones under a plan. Only they can show the hosts' rate.
_SAMPLE_SECONDS = 0.14
_WARM_SECONDS = 0.08  # a sum that lasts this much beyond its first tick is measured without that
_SAMPLE_SUMS = 3  # of a trial, where the sums are over too soon to fill a sample
_FIRST_GAP, _LONGEST_GAP = 2.0, 30.0  # seconds between trials, while the servers lag and otherwise
_LAGGING = 1.25  # the servers' time over the peer path's
_DROP = 0.85  # of the rate before. Such a sample may be chance, so another follows.
_BITS = 8 * BLOCK_BYTES

Ring = Callable[[], None]


class Meter:
    """It belongs to the group's thread. Only the function from `begin` runs on another."""

    def __init__(self, mesh: Mesh, report: Callable[[pb.MeasureRequest], None]) -> None:
        self._mesh, self._report = mesh, report
        # Whatever disturbs a sample lowers it, so the best of the last few counts.
        self._servers: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=2))
        self._hosts: deque[float] = deque(maxlen=8)

    def follow(self, plan: pb.Plan, engine: Engine) -> None:
        """Begin with a new plan, whose first large sum is a trial."""
        self._plan, self._engine = plan, engine
        self._stats = engine.stats
        for address in self._servers.keys() - {tree.address for tree in plan.trees}:
            del self._servers[address]
        self._due, self._tried, self._gap = 0.0, 0.0, _FIRST_GAP
        self._large = self._trial = self._news = self._host_news = False
        self._large_sums = 0
        self._reset()

    def begin(self, blocks: int, ring: Ring | None) -> Ring | None:
        """A sum of so many blocks begins. Returns what to run in place of its peer path."""
        self._large = blocks >= LARGE_BLOCKS
        if not self._large:
            return ring
        self._large_sums += 1
        self._began = time.monotonic()
        self._trial = self._began >= self._due
        self._seen = self._engine.progress()
        self._cold: tuple[list[Progress], list[Progress]] | None = None
        self._ticks = 0
        self._open = threading.Event()  # set once the ring may start
        self._ring: tuple[float, float] | None = None  # when it is over: its seconds, and the rate
        self._ringing = ring is not None
        self._together = 0.0
        if not self._trial:
            self._open.set()
            if self._ringing:
                self._reset()
        return None if ring is None else lambda: self._time(ring)

    def tick(self, last: bool = False) -> None:
        """Call it often while the servers sum, and when they have stopped."""
        if not self._large:
            return
        before, self._seen = self._seen, self._engine.progress()
        self._ticks += 1
        if not (self._ringing and self._open.is_set()):
            if self._ticks == 1 and not last:
                self._cold = before, self._seen  # the queues on the way were still filling
            else:
                self._add(before, self._seen)
            if last and self._cold and self._seconds() < _WARM_SECONDS:
                self._add(*self._cold)
        elif self._ring is not None:
            self._ring_ended(self._ring[1])
        self._sums += last and self._trial
        ample = last and self._trial and self._seconds() >= _WARM_SECONDS
        if self._seconds() >= _SAMPLE_SECONDS or self._sums >= _SAMPLE_SUMS or ample:
            self._sample()
            self._cold = None
            self._open.set()
        if last:
            self._open.set()
            self._stopped = time.monotonic()
        if not self._ringing:
            self._send()

    def end(self) -> None:
        """Both parts of the sum are over."""
        if not self._large or self._ring is None:
            return
        if self._ringing:
            self._ring_ended(self._ring[1])
        self._send()
        lagging = self._stopped - self._began > _LAGGING * self._ring[0]
        if lagging and not self._trial and self._stopped > self._tried + self._gap:
            self._due, self._gap = 0.0, min(2 * self._gap, _LONGEST_GAP)
        if not self._trial:
            self._reset()  # the end of a sum is no fair sample

    def _ring_ended(self, rate: float) -> None:
        self._ringing = False
        if self._large_sums <= UNPACED_SUMS:
            self._hosts.append(rate)
            self._host_news = True
            self._news |= self._tried > 0

    def _time(self, ring: Ring) -> None:
        self._open.wait()
        began, sent = time.monotonic(), self._sent()
        ring()
        seconds = time.monotonic() - began
        self._ring = seconds, 8 * (self._sent() - sent) / seconds

    def _sent(self) -> float:
        tree = self._plan.trees[0]
        return float(self._mesh.sent + self._stats.results * 4 * tree.words)

    def _reset(self) -> None:
        self._blocks: Counter[str] = Counter()
        self._busy: dict[str, float] = defaultdict(float)
        self._sums = 0

    def _add(self, before: list[Progress], after: list[Progress]) -> None:
        """A server's cores share its link, so they count together."""
        busy: dict[str, float] = defaultdict(float)
        for tree, then, now in zip(self._plan.trees, before, after, strict=True):
            self._blocks[tree.address] += now.blocks - then.blocks
            busy[tree.address] = max(busy[tree.address], now.seconds - then.seconds)
        for address, seconds in busy.items():
            self._busy[address] += seconds

    def _seconds(self) -> float:
        return max(self._busy.values(), default=0.0)

    def _sample(self) -> None:
        """Turn what has been counted into rates. With no result at all, some host stood still."""
        if total := self._blocks.total():
            self._together = _BITS * total / self._seconds()
            dropped = changed = False
            for address, seconds in self._busy.items():
                if seconds > (0 if self._trial else self._seconds() / 2):
                    rates, rate = self._servers[address], _BITS * self._blocks[address] / seconds
                    best = max(rates, default=0.0)
                    # Outside a trial, other servers may have ended and left it more room.
                    rates.append(rate if self._trial else min(rate, best or rate))
                    dropped |= rate < _DROP * max(rates)
                    changed |= max(rates) < _DROP * best
            self._news |= self._trial or changed
            if self._trial:
                self._tried = time.monotonic()
                self._due = 0.0 if dropped or not self._sure() else self._tried + _LONGEST_GAP
        self._reset()

    def _sure(self) -> bool:
        """A job's first sum also pays for its memory, so one sample is not enough."""
        return all(len(rates) > 1 for rates in self._servers.values())

    def _send(self) -> None:
        if self._news and self._sure():
            host = max(self._hosts) if self._host_news else 0.0
            self._news = self._host_news = False
            self._report(
                pb.MeasureRequest(
                    version=self._plan.version,
                    servers={address: max(rates) for address, rates in self._servers.items()},
                    together=self._together,
                    host=host,
                )
            )
