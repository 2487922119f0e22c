"""How many blocks in flight a group can use, and how many it gets of one switch."""

import bisect
import math
from collections.abc import Mapping, Sequence

from controlplane.scheduling.model import GroupKey, Shape
from p4src.protocol import BLOCK_BYTES

HOST_PAUSE = 0.032  # seconds that a host may be off the CPU while its link stays busy
MIN_BLOCKS = (256 << 10) // BLOCK_BYTES
MAX_BLOCKS = (2 << 20) // BLOCK_BYTES


def useful_blocks(shape: Shape) -> int:
    """More blocks in flight than this would not make the group faster."""
    if shape.rate is None:
        return MAX_BLOCKS
    blocks = math.ceil(shape.rate / 8 * (shape.round_trip + HOST_PAUSE) / BLOCK_BYTES)
    return max(MIN_BLOCKS, min(blocks, MAX_BLOCKS))


def divide(blocks: int, wants: Mapping[GroupKey, int]) -> dict[GroupKey, int]:
    """Equal shares for jobs, and within a job for its groups. What one cannot use, others get.

    Every group gets at least one block, so there must be as many blocks as groups.
    """
    jobs: dict[str, list[GroupKey]] = {}
    for key in wants:
        jobs.setdefault(key.job, []).append(key)
    bounds = [(len(keys), sum(wants[key] for key in keys)) for keys in jobs.values()]
    shares: dict[GroupKey, int] = {}
    for keys, share in zip(jobs.values(), _level(blocks, bounds), strict=True):
        shares.update(zip(keys, _level(share, [(1, wants[key]) for key in keys]), strict=True))
    return shares


def _level(total: int, bounds: Sequence[tuple[int, int]]) -> list[int]:
    """The highest common level that `total` pays for, held within each one's bounds."""

    def fill(level: int) -> list[int]:
        return [max(low, min(level, high)) for low, high in bounds]

    return fill(bisect.bisect_right(range(total + 1), total, key=lambda n: sum(fill(n))) - 1)
