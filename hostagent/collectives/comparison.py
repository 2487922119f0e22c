"""Finds what a group gains from its servers, from the times that its collectives really take.

During a *comparison* the engine sends them through the servers and among the hosts by turns, and
times them (engine/native/comparison.h). This starts one, and ends it when the result is clear.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from controlplane.api import controller_pb2 as pb
from controlplane.api.limits import LEAST_GAIN
from hostagent.collectives.meter import Meter
from hostagent.collectives.regroup import Fault, Objection
from hostagent.collectives.routes import Route
from hostagent.engine._native import lib
from hostagent.group.journal import Journal
from p4src.protocol import BLOCK_BYTES

_FEWEST, _ENOUGH = 4, 40  # timings on each path, of the size that takes most time
_ENOUGH_SECONDS = 1.0  # of timings. In less, one busy moment could decide.
_COVERED = 0.8  # of the time, by sizes that have taken both paths
_SIGMAS, _PRECISE = 2.5, 0.03
_HOPELESS = 0.9  # a gain below this need not be known precisely

_ANSWER_SECONDS = 0.3  # in which the controller answers the first rates with a better plan
_UNMEASURED_COLLECTIVES = 64  # after which the sums are taken to be too short to show rates
_LEAST_REST = 30.0  # seconds between two comparisons
_REST, _REST_IF_CHANGED = 100, 20  # for each second that the last has cost; under a new split
_RELEASE_SECONDS = 2.0  # for the controller to take back servers that lose


class Timing(NamedTuple):
    kind: int
    size: int  # in bytes
    among_hosts: bool
    seconds: float


class Verdict(NamedTuple):
    gain: float  # the speed with the servers, over that without
    lost: float  # seconds, by taking the slower path in turn


@dataclass
class _Pace:
    """Seconds a byte, over some collectives."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def variance(self) -> float:
        """Of the mean."""
        return max(self.squares / self.count - self.mean**2, 0) / (self.count - 1)


@dataclass
class _Sort:
    """Collectives of one kind, and about one size."""

    paces: tuple[_Pace, _Pace] = field(default_factory=lambda: (_Pace(), _Pace()))
    size: int = 0
    seconds: float = 0.0

    @property
    def pairs(self) -> int:
        return min(pace.count for pace in self.paces)


class Evidence:
    def __init__(self) -> None:
        self._sorts: dict[tuple[int, int], _Sort] = defaultdict(_Sort)

    def add(self, timings: Iterable[Timing]) -> None:
        for timing in timings:
            size = timing.size + BLOCK_BYTES
            sort = self._sorts[timing.kind, int(4 * math.log2(size))]
            sort.size += size
            sort.seconds += timing.seconds
            pace = sort.paces[timing.among_hosts]
            pace.count += 1
            pace.total += timing.seconds / size
            pace.squares += (timing.seconds / size) ** 2

    def verdict(self) -> Verdict | None:
        """None while more timings could change it."""
        sorts = [sort for sort in self._sorts.values() if sort.pairs > 1]
        seconds = sum(sort.seconds for sort in sorts)
        if seconds <= _COVERED * sum(sort.seconds for sort in self._sorts.values()):
            return None
        # What all of them would have taken on either path.
        paths = [[(sort.size, sort.paces[path]) for sort in sorts] for path in (False, True)]
        times = [sum(size * pace.mean for size, pace in path) for path in paths]
        spreads = [sum(size**2 * pace.variance for size, pace in path) for path in paths]
        error = math.sqrt(sum(spread / t**2 for spread, t in zip(spreads, times, strict=True)))
        gain, pairs = times[1] / times[0], max(sorts, key=lambda sort: sort.seconds).pairs
        clear = error < _PRECISE and abs(math.log(gain / LEAST_GAIN)) > _SIGMAS * error
        hopeless = math.log(gain / _HOPELESS) < -_SIGMAS * error
        settled = (clear or pairs >= _ENOUGH) and seconds >= _ENOUGH_SECONDS
        if pairs >= _FEWEST and (settled or hopeless):
            return Verdict(gain, max(seconds - min(times), 0))
        return None


class Comparison:
    """It belongs to the group's thread, on the first host."""

    def __init__(
        self, journal: Journal, meter: Meter, report: Callable[[pb.MeasureRequest], None]
    ) -> None:
        self._native: Any = journal.native
        self._meter, self._report, self._on_servers = meter, report, False
        self._begin_with(frozenset())

    def follow(self, route: Route) -> None:
        """A new split among the same servers goes on with their evidence."""
        servers, self._on_servers = frozenset(t.address for t in route.trees), route.on_servers
        if route.on_servers and (servers != self._servers or self._has_lost()):
            self._begin_with(servers)
        elif self._verdict is not None:
            self._due = self._ended + max(_LEAST_REST, _REST_IF_CHANGED * self._verdict.lost)
        self._native.comparing = route.on_servers and self._evidence is not None

    def look(self) -> None:
        """Call it a few times a second while the group sums."""
        if not self._on_servers:
            return
        native, now = self._native, time.monotonic()
        unmeasured = native.number > self._first + _UNMEASURED_COLLECTIVES
        if self._due == math.inf and (self._meter.reports > self._reports or unmeasured):
            self._due = now + _ANSWER_SECONDS
        if self._evidence is None and now > self._due:
            self._evidence, self._read, native.comparing = Evidence(), native.timed, True
        if self._evidence is None or (timed := native.timed) == self._read:
            return
        numbers, self._read = range(max(self._read, timed - lib.TIMINGS + 1), timed), timed
        self._evidence.add(
            Timing(each.kind, each.bytes, each.among_hosts, each.microseconds / 1e6)
            for each in (native.timings[number % lib.TIMINGS] for number in numbers)
        )
        if verdict := self._evidence.verdict():
            self._evidence, self._verdict, self._ended, native.comparing = None, verdict, now, False
            self._due = now + max(_LEAST_REST, _REST * verdict.lost)
            self._report(pb.MeasureRequest(gain=verdict.gain, lost=verdict.lost))

    def objection(self) -> Objection | None:
        """To a plan that loses, if the controller is away and leaves it standing."""
        overdue = self._on_servers and time.monotonic() > self._ended + _RELEASE_SECONDS
        if self._verdict is None or not (overdue and self._has_lost()):
            return None
        text = f"with servers its sums had {self._verdict.gain:.2f} times their speed without"
        return Objection(fault=Fault.UNFIT, text=text)

    def _begin_with(self, servers: frozenset[str]) -> None:
        self._servers, self._first, self._reports = (
            servers,
            self._native.number,
            self._meter.reports,
        )
        self._evidence: Evidence | None = None
        self._verdict: Verdict | None = None
        self._read, self._ended, self._due = 0, 0.0, math.inf

    def _has_lost(self) -> bool:
        return self._verdict is not None and self._verdict.gain < LEAST_GAIN
