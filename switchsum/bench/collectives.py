"""The collectives that the benchmark times."""

import enum


class Collective(enum.StrEnum):
    """A size is that of the whole tensor, as in nccl-tests. The root is rank 0."""

    ALL_REDUCE = enum.auto()
    REDUCE_SCATTER = enum.auto()
    REDUCE = enum.auto()
    BROADCAST = enum.auto()
    ALL_GATHER = enum.auto()

    @property
    def has_parts(self) -> bool:
        """Whether the whole is a part for each rank."""
        return self in (Collective.REDUCE_SCATTER, Collective.ALL_GATHER)

    def copies(self, ranks: int) -> float:
        """Of the whole, that a ring sends over each link. It turns algbw into busbw."""
        lap = (ranks - 1) / ranks
        return 2 * lap if self == Collective.ALL_REDUCE else lap if self.has_parts else 1.0

    def fitted(self, size: int, ranks: int) -> int:
        """The least size from this one up that the ranks can share."""
        return size + -size % (4 * ranks) if self.has_parts else size
