"""What the agents tell the coordinating host about their ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Progress(NamedTuple):
    """The latest report on a rank. It travels as JSON."""

    phase: int
    step: int
    step_seconds: float
    idle: float  # seconds since its last step
    arrived: int  # the proposed step at which it waits, or 0
    finished: int  # 0, or the `Ending` that it has announced
    leased: bool
    distance: float
    objects: bool = False  # it wants gossip to end, with leases or without
    mark: int = 0  # how far its script has come
    wish: int = 0  # 0, or the `Word` with which it has asked for a meeting
    wished_at: int = 0  # the mark that the others have to reach for that
    meetings: int = 0  # that have ended on its host
    called: Mapping[str, int] = {}  # by group: its collectives, while it waits for the others
    pending: Mapping[str, int] = {}  # the same, of the groups in which one has not ended

    def waits_for(self, other: Progress) -> bool:
        """Whether this rank is in a collective that the other, which waits itself, has to call."""
        return any(count > other.called.get(group, count) for group, count in self.pending.items())
