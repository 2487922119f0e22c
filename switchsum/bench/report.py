"""A comparison as a table."""

from rich import box
from rich.table import Table

from switchsum.bench.measure import Comparison, Timing
from switchsum.bench.sizes import format_size


def title(comparison: Comparison) -> str:
    """What was measured, in a line."""
    fabric = comparison.fabric
    links = [
        f"{key} {value}" for key in ("rate", "loss", "delay") if (value := getattr(fabric, key))
    ]
    setting = [fabric.topo, f"{comparison.ranks} ranks", f"{fabric.switch} switch", *links]
    return f"{', '.join(setting)}; {comparison.iterations} iterations, all checked"


def table(comparison: Comparison) -> Table:
    """A row for each size and backend."""
    made = Table("size", "backend", "path", box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in ("median ms", "best ms", "sent/host", "speed-up"):
        made.add_column(heading, justify="right")
    for result in comparison.results:
        size = format_size(result.bytes) if result.bytes else result.collective
        speedup = f"{result.speedup:.2f}×" if result.speedup else ""
        made.add_row(size, "switchsum", *_cells(result.switchsum), speedup)
        if result.gloo:
            made.add_row("", "gloo", *_cells(result.gloo))
    return made


def _cells(timing: Timing) -> list[str]:
    times = [f"{seconds * 1e3:.3f}" for seconds in (timing.median_seconds, timing.best_seconds)]
    return [timing.path, *times, format_size(timing.bytes_per_host)]
