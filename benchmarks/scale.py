"""All-reduce with more ranks and larger tensors, beside Gloo: `python -m benchmarks.scale`.

The links are unshaped, so the cores are the limit.
"""

import functools
from pathlib import Path

from benchmarks.allreduce import MIB
from benchmarks.figures import RUNS, main
from benchmarks.sides import SWITCHES, beside_gloo, faster, side
from switchsum.bench.pace import Pace
from switchsum.bench.sizes import format_size
from switchsum.lab.fabric import Fabric

ROOM = 4  # for each host, in tensors: its own, what its agent keeps, and a margin


def name(size, kind, hosts, per_host):
    return f"{format_size(size)}, {hosts} hosts of {per_host}, unshaped, {SWITCHES[kind]}"


def races(kind, hosts, per_host, paces):
    for size, runs in beside_gloo(Fabric(f"star:{hosts}", kind), paces, per_host=per_host).items():
        faster(name(size, kind, hosts, per_host), *runs)


def ranks(kind):
    """Four on each host, as GPU machines have."""
    paces = {1 << 10: Pace(3, 1, burst=5, cpu=False), 64 * MIB: Pace(2, warm_ups=1)}
    races(kind, 4, 4, paces)


def tensor(kind):
    """On 8 hosts, or on as many as the free memory allows."""
    size = 640 * MIB
    free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    if (hosts := min(8, free // (ROOM * size))) < 2:
        raise SystemExit(f"this needs {format_size(2 * ROOM * size)} of free memory")
    races(kind, hosts, 1, {size: Pace(1, warm_ups=1)})


def group(kind):
    """So many ranks are slow to start, so each side makes all its runs in one job."""
    size, hosts, per_host, runs = 4 * MIB, 10, 8, []
    for backend, switch in ("switchsum", kind), ("gloo", "bridge"):
        with side(backend, Fabric(f"star:{hosts}", switch), per_host) as job:
            runs.append(job([(size, Pace(1, warm_ups=int(run == 0))) for run in range(RUNS)]))
    faster(name(size, kind, hosts, per_host), *runs)


if __name__ == "__main__":
    main(
        {
            f"{part.__name__}_{path}": functools.partial(part, kind)
            for part in (ranks, tensor, group)
            for path, kind in (("switch", "native"), ("peer", "bridge"))
        }
    )
