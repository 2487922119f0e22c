"""Aggregation servers on ordinary links, beside Gloo: `python -m benchmarks.servers`.

The controller is told no rate. Each figure is the median of the sums after the first two.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.allreduce import MIB, speedup
from benchmarks.figures import main
from controlplane.topology import dump_topology
from switchsum.bench.measure import compare
from switchsum.lab.fabric import Fabric

RATE = 100e6


def measure(hosts: int, servers: int, least: float, factor: float = 1.0) -> None:
    """`factor` is the rate of a server's link over that of a host's."""
    topology = Fabric(f"star:{hosts}", rate=f"{RATE:.0f}", servers=servers).topology()
    links = tuple(
        replace(link, rate=RATE * factor) if link.a.startswith("server") else link
        for link in topology.links
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "topology.yaml")
        path.write_text(dump_topology(replace(topology, links=links)))
        (result,) = compare(Fabric(str(path)), [4 * MIB], 15).results
    where = f"{servers} server{'s' * (servers > 1)} at {RATE * factor / 1e6:g}mbit"
    speedup(f"{hosts} hosts at 100mbit, {where}", result, least)


def equal() -> None:
    measure(5, 1, least=1.0)
    measure(4, 3, least=1.25)
    measure(8, 8, least=1.55)


def unequal() -> None:
    measure(8, 1, least=1.55, factor=8)
    measure(4, 1, least=0.9, factor=0.1)


if __name__ == "__main__":
    main({part.__name__: part for part in (equal, unequal)})
