"""One timer for all of the agent's groups, so that a thousand wake it no more often than one."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

_STANDSTILL_SECONDS = 2.0


class Tick(NamedTuple):
    now: float
    awake: float  # since when this process has run without standing still
    major: bool  # every second tick is
    turn: bool  # on each major tick it is one watcher's turn, for what is too dear for all to do


Watcher = Callable[[Tick], None]


class Clock:
    """It belongs to the event loop, and stands still without watchers. Those must not raise."""

    def __init__(self) -> None:
        self._watchers: dict[Watcher, None] = {}  # in the order of their turns
        self._timer: asyncio.TimerHandle | None = None
        self._seconds, self._last = 0.0, Tick(0.0, 0.0, False, False)

    def add(self, watcher: Watcher, seconds: float) -> None:
        """All watchers share one period, the one given last."""
        self._watchers[watcher], self._seconds = None, seconds
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._tick)

    def remove(self, watcher: Watcher) -> None:
        self._watchers.pop(watcher, None)
        if not self._watchers and self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def read(self) -> Tick:
        """For a look between two ticks."""
        now, last = time.monotonic(), self._last
        return Tick(now, now if now - last.now > _STANDSTILL_SECONDS else last.awake, True, False)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._tick)
        self._last = tick = self.read()._replace(major=not self._last.major)
        first, *others = self._watchers
        if tick.major:
            self._watchers[first] = self._watchers.pop(first)
        first(tick._replace(turn=tick.major))
        for watcher in others:
            watcher(tick)
