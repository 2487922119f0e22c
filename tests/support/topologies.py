"""Topologies for tests of routes and schedules."""

import dataclasses
import random

from controlplane.topology import Topology
from controlplane.topology.complete import complete
from controlplane.topology.schema import Draft, HostEntry, LinkEntry, SwitchEntry


def random_topology(rng: random.Random) -> Topology:
    """A connected mesh with loops and parallel links, of switches of all kinds."""
    switches = [
        SwitchEntry(
            name=f"s{i}",
            aggregates=rng.random() < 0.7,
            slots=rng.choice([0, 16, 100, 1024, 16384]),
            words=rng.choice([256, 256, 64]),
            p4runtime=f"127.0.0.1:{i + 1}",
        )
        for i in range(rng.randint(1, 9))
    ]
    hosts = [HostEntry(name=f"h{i}") for i in range(rng.randint(2, 14))]
    pairs = [(host, rng.choice(switches)) for host in hosts]
    pairs += [(switches[i], rng.choice(switches[:i])) for i in range(1, len(switches))]
    pairs += [tuple(rng.sample(switches, 2)) for _ in range(len(switches) - 1)]
    rng.shuffle(pairs)
    links = [LinkEntry(a=a.name, b=b.name, rate=rng.choice(["none", "100M"])) for a, b in pairs]
    return complete(Draft(hosts=hosts, switches=switches, links=links))


def with_switches(topology: Topology, names=None, **changes) -> Topology:
    """The topology with `changes` to the named switches, or to all."""
    switches = tuple(
        dataclasses.replace(s, **changes) if names is None or s.name in names else s
        for s in topology.switches
    )
    return dataclasses.replace(topology, switches=switches)


def cables(topology: Topology) -> dict[tuple[str, int], tuple[str, int]]:
    """What each node's port is plugged into."""
    ends = {(link.a, link.a_port): (link.b, link.b_port) for link in topology.links}
    return ends | {far: near for near, far in ends.items()}
