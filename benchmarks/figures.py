"""Prints a benchmark's figures beside their targets."""

import os
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence

RUNS = 5  # of a figure that the cores bound, and that therefore scatters


def figure(
    name: str,
    value: float,
    unit: str = "",
    *,
    least: float | None = None,
    most: float | None = None,
    detail: str = "",
) -> None:
    target = ""
    if least is not None:
        target = f"at least {least:g}: {'met' if value >= least else 'MISSED'}"
    elif most is not None:
        target = f"at most {most:g}: {'met' if value <= most else 'MISSED'}"
    print(f"{name:<58} {value:8.3g} {unit:<4} {target:<22} {detail}".rstrip(), flush=True)


def spread(
    name: str,
    values: Sequence[float],
    unit: str = "",
    *,
    least: float | None = None,
    most: float | None = None,
    detail: str = "",
) -> None:
    """The median of several runs, with their range."""
    extent = f"from {min(values):.3g} to {max(values):.3g} in {len(values)} runs"
    detail = f"{extent}; {detail}" if detail else extent
    figure(name, statistics.median(values), unit, least=least, most=most, detail=detail)


def main(parts: Mapping[str, Callable[[], None]]) -> None:
    """Run the parts named on the command line, or all."""
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"no part {', '.join(unknown)}; there are {', '.join(parts)}")
    os.environ.pop("SWITCHSUM_ENABLE", None)  # it would turn the baselines' Gloo into ours
    for name in sys.argv[1:] or parts:
        parts[name]()
