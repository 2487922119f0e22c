"""Finds each lease a range of one switch's slots."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TypeVar

K = TypeVar("K", bound=Hashable)


def allocate(
    capacity: int, sizes: Mapping[K, int], kept: Mapping[K, range], pinned: Collection[range] = ()
) -> dict[K, range]:
    """A range for each of `sizes`, apart from each other and from `pinned`.

    The ranges in `kept` stay, unless the gaps between them are too short; then the smallest move.
    A lease is left out only if it does not fit even when all of them move.
    """
    staying = sorted(kept, key=lambda key: (-len(kept[key]), kept[key].start))
    while True:
        placed = {key: kept[key] for key in staying}
        gaps = gaps_in(capacity, [*pinned, *placed.values()])
        for key in sorted(sizes, key=lambda key: -sizes[key]):
            size = sizes[key]
            if key not in placed and (fitting := [gap for gap in gaps if len(gap) >= size]):
                gap = min(fitting, key=len)
                gaps[gaps.index(gap)] = gap[size:]
                placed[key] = gap[:size]
        if len(placed) == len(sizes) or not staying:
            return placed
        del staying[-1 - (len(kept) - len(staying)) // 2 :]


def gaps_in(capacity: int, used: Iterable[range]) -> list[range]:
    gaps, start = [], 0
    for taken in [*sorted(used, key=lambda taken: taken.start), range(capacity, capacity)]:
        if start < taken.start:
            gaps.append(range(start, taken.start))
        start = taken.stop
    return gaps
