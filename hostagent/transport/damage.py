"""Tells damage that passes from damage that goes on, at the receiving end of a connection."""

from __future__ import annotations

_READS = 8
_SECONDS = 3.0


class DamageRecord:
    def __init__(self) -> None:
        self._since_intact = self._since_progress = 0  # reads that brought damage
        self._first = self._last = 0.0  # of those since the last intact frame

    def note_damage(self, now: float) -> None:
        if not self._since_intact:
            self._first = now
        self._last = now
        self._since_intact += 1
        self._since_progress += 1

    def note_intact(self) -> None:
        self._since_intact = 0

    def note_progress(self) -> None:
        """The next frame in order has arrived."""
        self._since_progress = 0

    @property
    def hopeless(self) -> bool:
        """Bytes keep coming, and for seconds no frame among them has been intact."""
        return self._since_intact >= _READS and self._last - self._first > _SECONDS

    def explains_hang_up(self, now: float) -> bool:
        """Whether the other end is likely to have given up because of damage."""
        return self._since_progress >= _READS and now - self._last < _SECONDS
