"""CPU time: what a rank reads around its collectives, and the sum over all ranks.

A process's CPU clock counts all its threads, in user and kernel mode. Reading one is a single
system call, which wakes nobody.
"""

import ctypes
import json
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from switchsum.lab.client import Lab

Role = Literal["rank", "agent", "switch"]
Span = tuple[Role, int, int, int]
"""A process's role and id, and its clock in nanoseconds before and after an iteration."""

_DAEMONS = "BENCH_DAEMONS"


def environment(lab: Lab, native: bool) -> dict[str, str]:
    """Tells a lab's ranks which processes are the agents and, if they are `native`, switches."""
    running = lab.daemons()
    kinds = ("switch", "server") if native else ("server",)
    switches = [node.name for node in lab.layout.nodes if node.kind in kinds and node.daemon]
    daemons = {
        "agents": [running[host] for host in lab.hosts if host in running],
        "switches": [running[switch] for switch in switches],
    }
    return {_DAEMONS: json.dumps(daemons)}


class Clocks:
    """The CPU clocks of this rank, of its host's agent and of the switches."""

    def __init__(self, rank: int, world: int) -> None:
        daemons = json.loads(os.environ.get(_DAEMONS, "{}"))
        self._processes: list[tuple[Role, int]] = [("rank", os.getpid())]
        if agents := daemons.get("agents"):
            self._processes.append(("agent", agents[rank * len(agents) // world]))
        self._processes += [("switch", pid) for pid in daemons.get("switches", [])]
        self._clocks = [_clock_of(pid) for _, pid in self._processes]

    def read(self) -> list[int]:
        return [time.clock_gettime_ns(clock) for clock in self._clocks]

    def spans(self, before: Sequence[int], after: Sequence[int]) -> list[Span]:
        """Two results of `read`, with the process that each number belongs to."""
        readings = zip(self._processes, before, after, strict=True)
        return [(role, pid, start, end) for (role, pid), start, end in readings]


def _clock_of(pid: int) -> int:
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, f"cannot read the CPU time of process {pid}: {os.strerror(error)}")
    return clock.value


def median_seconds(ranks: Sequence[Sequence[Sequence[Span]]], *roles: Role) -> float | None:
    """What the processes in these roles spend in an iteration, or None if there are none.

    `ranks` has each rank's spans for each iteration. A process that several ranks have read counts
    once, from the first rank's start to the last one's end.
    """
    totals = []
    for iteration in zip(*ranks, strict=True):
        readings: dict[int, list[int]] = defaultdict(list)
        for spans in iteration:
            for role, pid, start, end in spans:
                if role in roles:
                    readings[pid] += [start, end]
        if readings:
            totals.append(sum(max(times) - min(times) for times in readings.values()) / 1e9)
    return statistics.median(totals) if totals else None
