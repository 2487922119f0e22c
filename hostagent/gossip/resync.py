"""Decides at which step a gossiping job returns to the switch. No sockets, and no clock.

It calls a step that no rank has passed. Ranks wait there until it says that all have arrived, or
calls the return off. It has no part in any exchange.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hostagent.ipc.signals import Signal, Word

_MARGIN_SECONDS = 0.3  # for a call to reach every rank; it doubles when one comes too late
_MOST_MARGIN_SECONDS = 10.0


class Standing(NamedTuple):
    """What a rank's agent last said of it."""

    phase: int
    step: int
    pace: float
    idle: float  # seconds since its last step
    arrived: int  # the called step at which it waits, or 0
    finished: bool
    leased: bool
    distance: float


class ResyncCoordinator:
    def __init__(self, world: int, longest_wait: float, name: Callable[[Iterable[int]], str]):
        self._world, self._longest_wait, self._name = world, longest_wait, name
        self.standings: dict[int, Standing] = {}
        self.obstacle = ""  # why the job does not return although it has leases
        self._phase = self._called = 0
        self._settled = self._said = False
        self._margin, self._next_try = _MARGIN_SECONDS, 0.0
        self._first_arrival: float | None = None
        self._last_called = 0

    def decide(self, now: float) -> Signal | None:
        """What to tell every rank, if anything."""
        phases = {standing.phase for standing in self.standings.values()}
        if len(self.standings) < self._world or len(phases) > 1:
            return None
        if (phase := phases.pop()) != self._phase:
            self._phase, self._called, self._settled, self._said = phase, 0, False, False
        working = self._working()
        if self._settled or not working:
            return None
        if not all(standing.leased for standing in self.standings.values()):
            self.obstacle, self._said = "", False
            return self._off("") if self._called else None
        if self._called:
            return self._judge(working, now)
        if now < self._next_try or not all(standing.pace for standing in working.values()):
            return None
        return self._call(working)

    def stuck(self, timeout: float) -> list[int]:
        """The ranks that finished ones wait for, if none of them has stepped for that long."""
        working = self._working()
        waited_for = len(working) < len(self.standings) == self._world and not self._settled
        idle = all(s.idle > timeout and s.phase == self._phase for s in working.values())
        return sorted(working) if waited_for and idle else []

    def _working(self) -> dict[int, Standing]:
        return {rank: s for rank, s in self.standings.items() if not s.finished}

    def _call(self, working: dict[int, Standing]) -> Signal | None:
        step = max(s.step + math.ceil(self._margin / s.pace) for s in working.values())
        step = max(step, self._last_called + 1)  # so that an old arrival never counts
        due = {rank: (step - s.step) * max(s.pace, s.idle) for rank, s in working.items()}
        last = max(due, key=due.__getitem__)
        if (wait := due[last] - min(due.values())) <= self._longest_wait:
            self._called = self._last_called = step
            self.obstacle, self._first_arrival = "", None
            return Signal(Word.CALL, self._phase, step)
        behind = max(s.step for s in working.values()) - working[last].step
        self.obstacle = (
            f"{self._name([last])} is {behind} steps behind, so the others would wait about "
            f"{wait:.0f} s for it, and the bound is {self._longest_wait:g} s"
        )
        said, self._said = self._said, True
        return None if said else self._off(self.obstacle)

    def _judge(self, working: dict[int, Standing], now: float) -> Signal | None:
        if any(map(self._missed, working.values())):
            self._margin = min(2 * self._margin, _MOST_MARGIN_SECONDS)
            return self._off("")
        late = [rank for rank, standing in working.items() if standing.arrived != self._called]
        if not late:
            self._settled, self._margin = True, max(self._margin / 2, _MARGIN_SECONDS)
            return Signal(Word.GO, self._phase, self._called)
        if len(late) < len(working) and self._first_arrival is None:
            self._first_arrival = now
        if self._first_arrival is None or now - self._first_arrival <= self._longest_wait:
            return None
        self._next_try, self._said = now + 4 * self._longest_wait, True
        self.obstacle = (
            f"{self._name(sorted(late))} did not reach step {self._called} within "
            f"{self._longest_wait:g} s of the first"
        )
        return self._off(self.obstacle)

    def _missed(self, standing: Standing) -> bool:
        """Whether the rank has passed the called step without hearing of it."""
        unaware = standing.arrived != self._called and standing.idle > _MARGIN_SECONDS
        return standing.step > self._called or (standing.step == self._called and unaware)

    def _off(self, why: str) -> Signal:
        step, self._called = self._called, 0
        return Signal(Word.OFF, self._phase, step, why)
