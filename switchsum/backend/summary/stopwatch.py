"""Measures for how long at least one of many overlapping calls was under way."""

from __future__ import annotations

from collections.abc import Iterable

Span = tuple[float, float]

_MAX_SPANS = 2048
_KEPT_SPANS = 256  # for a call that has begun before them, and has yet to end


def merged(spans: Iterable[Span]) -> list[Span]:
    """The same moments, as disjoint spans in order."""
    disjoint: list[Span] = []
    latest = float("-inf")
    for span in sorted(spans):
        if span[0] > latest:
            disjoint.append(span)
            latest = span[1]
        elif span[1] > latest:
            latest = span[1]
            disjoint[-1] = disjoint[-1][0], latest
    return disjoint


class Stopwatch:
    """It holds no lock, so any thread and any signal handler may add to it."""

    def __init__(self) -> None:
        self._spans: list[Span] = []
        self._seconds = 0.0  # of the spans that it no longer keeps
        self._horizon = float("-inf")  # where those end

    def add(self, start: float, end: float) -> None:
        """Call it when the call ends."""
        spans = self._spans
        spans.append((start, end))
        if len(spans) > _MAX_SPANS:
            spans, self._spans = self._spans, []
            spans = merged(spans)
            self._spans += spans[-_KEPT_SPANS:]
            if old := spans[:-_KEPT_SPANS]:
                self._seconds += self._length(old)
                self._horizon = old[-1][1]

    @property
    def seconds(self) -> float:
        return self._seconds + self._length(merged(self._spans.copy()))

    def _length(self, disjoint: list[Span]) -> float:
        counted = self._horizon
        return sum(
            [
                end - (start if start > counted else counted)
                for start, end in disjoint
                if end > counted
            ]
        )
