"""A comparison as a table."""

import json
from collections.abc import Sequence

from rich import box
from rich.table import Table

from switchsum.bench.collectives import Collective
from switchsum.bench.measure import Comparison
from switchsum.bench.sizes import format_size

_FORMAT = 1
# What that format promises, whatever else the classes come to hold.
_FABRIC_KEYS = ("topo", "switch", "slots", "pipeline", "rate", "loss", "delay", "seed", "servers")
_TIMING_KEYS = (
    *("median_seconds", "best_seconds", "seconds", "path", "bytes_per_host"),
    *("cpu_seconds_per_gb", "switch_cpu_seconds_per_gb"),
)
_HEADINGS = (
    *("size\n(B)", "count\n(floats)", "path", "time\n(us)"),
    *("algbw\n(GB/s)", "busbw\n(GB/s)", "sent by\na host", "CPU\n(s/GB)", "speed\nover Gloo"),
)


def title(comparison: Comparison) -> str:
    """What was measured, in a line."""
    fabric = comparison.fabric
    links = [
        f"{key} {value}"
        for key in ("servers", "rate", "loss", "delay")
        if (value := getattr(fabric, key))
    ]
    setting = [fabric.topo, f"{comparison.ranks} ranks", f"{fabric.switch} switch", *links]
    if comparison.collective != Collective.ALL_REDUCE:
        setting.insert(0, comparison.collective)
    return f"{', '.join(setting)}; {comparison.iterations} iterations, all checked"


def table(comparison: Comparison) -> Table:
    """A row for each size and backend, with the columns of nccl-tests."""
    made = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False, show_edge=False)
    for heading in _HEADINGS:
        made.add_column(heading, justify="right", overflow="fold")
    ring = comparison.collective.copies(comparison.ranks)
    for result in comparison.results:
        for timing in result.timings().values():
            rate = result.bytes / timing.median_seconds / 1e9
            gain = result.gloo and result.gloo.median_seconds / timing.median_seconds
            made.add_row(
                *(str(result.bytes or "barrier"), str(result.bytes // 4), timing.path),
                *(f"{timing.median_seconds * 1e6:.0f}", f"{rate:.4f}", f"{rate * ring:.4f}"),
                *(format_size(timing.bytes_per_host), _cost(timing.cpu_seconds_per_gb)),
                f"{gain:.2f}x" if gain else "",
            )
    return made


def _cost(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.{2 if seconds < 100 else 0}f}"


def _fields(value: object, keys: Sequence[str]) -> dict[str, object]:
    return {key: getattr(value, key) for key in keys}


def as_json(runs: Sequence[Comparison]) -> str:
    listed = [
        {
            "fabric": _fields(run.fabric, _FABRIC_KEYS),
            **_fields(run, ("hosts", "ranks", "iterations")),
            "results": [
                _fields(result, ("collective", "bytes", "speedup"))
                | {name: _fields(each, _TIMING_KEYS) for name, each in result.timings().items()}
                for result in run.results
            ],
        }
        for run in runs
    ]
    return json.dumps({"version": _FORMAT, "runs": listed}, indent=2, default=str)
