"""How often the benchmark calls a collective."""

from typing import NamedTuple


class Pace(NamedTuple):
    """For one size."""

    iterations: int
    warm_ups: int = 2
    burst: int = 50
    """Up to 4 KiB, an iteration is so many collectives in a row, and gives their mean time."""
    cpu: bool = True
    """Whether to read the CPU clocks. Below 1 MiB that doubles the iterations."""
