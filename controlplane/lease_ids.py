"""Lease ids, which only grow: also from a controller that lost its state to the next one.

Agents and delayed packets outlive a controller, so a new id is never below a count of the clock.
"""

LAST_ID = 0xFFFF_FFFF

_EPOCH = 1_767_225_600  # the start of 2026
_TICKS_PER_SECOND = 4
_CYCLE = LAST_ID - (1 << 28)  # 31 years; what is above it is for ids issued faster than the clock
_MOST_AHEAD = 1 << 24


def clock_id(now: float) -> int:
    """The lowest id to issue at `now`, in seconds since 1970."""
    return 1 + int(max(now - _EPOCH, 0) * _TICKS_PER_SECOND) % _CYCLE


def next_id(last: int, now: float) -> int | None:
    """The id after `last`, or None if there is none."""
    return max(last + 1, clock_id(now)) if last < LAST_ID else None


def credible(version: int, now: float) -> bool:
    """Whether to go past a version that an agent has seen. A bound keeps one from using all ids."""
    return version <= clock_id(now) + _MOST_AHEAD
