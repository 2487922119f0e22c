"""Runs the ranks in a lab for each backend, and puts their timings together."""

import json
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from switchsum.bench import cpu, mpi
from switchsum.bench.collectives import Collective
from switchsum.bench.sizes import BARRIER
from switchsum.lab import machine
from switchsum.lab.errors import LabError
from switchsum.lab.fabric import Fabric
from switchsum.lab.launch import start_lab


@dataclass(frozen=True)
class Timing:
    """One backend at one size. An iteration takes as long as its slowest rank."""

    median_seconds: float
    best_seconds: float
    seconds: list[float]
    path: str
    """`switch`, `peer`, `gloo` or `mpi`, or several joined by `+`."""
    bytes_per_host: int
    """What a host's interface sends for one collective, as the mean over the hosts."""
    cpu_seconds_per_gb: float | None = None
    """What the ranks and agents spend for each GB of tensor and each host. None for a barrier."""
    switch_cpu_seconds_per_gb: float | None = None
    """The same for all native switches together. None also where there is none."""


@dataclass(frozen=True)
class Result:
    """All backends at one size."""

    collective: str
    bytes: int
    switchsum: Timing
    gloo: Timing | None
    speedup: float | None
    """Gloo's median over switchsum's."""
    mpi: Timing | None = None

    def timings(self) -> dict[str, Timing]:
        every = {"switchsum": self.switchsum, "gloo": self.gloo, "mpi": self.mpi}
        return {backend: timing for backend, timing in every.items() if timing}


@dataclass(frozen=True)
class Comparison:
    """A whole run. It exists only if every sum was right."""

    fabric: Fabric
    hosts: int
    ranks: int
    iterations: int
    results: list[Result]
    collective: Collective = Collective.ALL_REDUCE


def compare(
    fabric: Fabric,
    sizes: Sequence[int],
    iterations: int,
    nproc_per_host: int = 1,
    gloo: bool = True,
    progress: Callable[[str], None] = lambda _: None,
    with_mpi: bool = False,
    collective: Collective = Collective.ALL_REDUCE,
) -> Comparison:
    """Time switchsum on `fabric`, then the baselines on bridges with the same links.

    Raises `LabError`.
    """
    hosts = len(fabric.topology().hosts)
    sizes = [collective.fitted(size, hosts * nproc_per_host) for size in sizes]
    with_mpi &= collective == Collective.ALL_REDUCE

    def timed(backend: str, on: Fabric) -> list[Timing]:
        progress(f"timing {backend} on {hosts} hosts with --switch {on.switch}")
        return measure(backend, on, sizes, iterations, nproc_per_host, collective=collective)

    ours = timed("switchsum", fabric)
    bridged, nothing = replace(fabric, switch="bridge"), [None] * len(sizes)
    theirs = timed("gloo", bridged) if gloo else nothing
    try:
        third = timed("mpi", bridged) if with_mpi else nothing
    except LabError as error:
        print(f"switchsum: going on without Open MPI: {error}", file=sys.stderr)
        third = nothing
    results = []
    for size, own, other, last in zip(sizes, ours, theirs, third, strict=True):
        speedup = other.median_seconds / own.median_seconds if other else None
        results.append(
            Result("barrier" if size == BARRIER else collective, size, own, other, speedup, last)
        )
    return Comparison(fabric, hosts, hosts * nproc_per_host, iterations, results, collective)


def measure(
    backend: str,
    fabric: Fabric,
    sizes: Sequence[int],
    iterations: int,
    nproc_per_host: int = 1,
    dtype: str = "float32",
    env: Mapping[str, str] | None = None,
    collective: Collective = Collective.ALL_REDUCE,
) -> list[Timing]:
    """Time one backend in a lab of its own."""
    command = [*machine.PYTHON, "-m", "switchsum.bench.rank", backend, collective.value, dtype]
    command += map(str, [iterations, *sizes])
    with start_lab(fabric, loopback=False, agents=backend == "switchsum") as lab:
        if backend == "mpi":
            outputs = mpi.run(lab, command, nproc_per_host, fabric.topology().subnet)
        else:
            variables = cpu.environment(lab, fabric.switch == "native") | dict(env or {})
            (job := lab.run(command, nproc_per_host=nproc_per_host, env=variables)).check()
            outputs = [rank.stdout for rank in job.ranks]
    lines = [output.splitlines()[-len(sizes) :] for output in outputs]
    rows = zip(*lines, strict=True)
    return [combine([json.loads(line) for line in row], nproc_per_host) for row in rows]


def combine(ranks: Sequence[dict[str, Any]], nproc_per_host: int = 1) -> Timing:
    """One timing from what each rank reported for a size."""
    seconds = [max(times) for times in zip(*(rank["seconds"] for rank in ranks), strict=True)]
    path = "+".join(sorted({path for rank in ranks for path in rank["paths"]}, reverse=True))
    sent = round(statistics.mean(rank["sent"] for rank in ranks))
    gigabytes = sum(rank["bytes"] for rank in ranks) / nproc_per_host / 1e9

    def per_gb(*roles: cpu.Role) -> float | None:
        spent = cpu.median_seconds([rank["cpu"] for rank in ranks], *roles)
        return spent / gigabytes if gigabytes and spent is not None else None

    costs = per_gb("rank", "agent"), per_gb("switch")
    return Timing(statistics.median(seconds), min(seconds), seconds, path, sent, *costs)
