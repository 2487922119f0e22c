"""What the scheduler is given, and what it answers."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from controlplane.entries import Neighbour
from controlplane.routing import Routing
from controlplane.topology import Topology
from p4src.protocol import BLOCK_BYTES, MAX_CHILDREN


class Fabric:
    """A topology with its routes and look-up tables."""

    def __init__(self, topology: Topology, fan_in: int = MAX_CHILDREN) -> None:
        self.fan_in = fan_in
        self.routing = Routing(topology)
        self.switches = {switch.name: switch for switch in topology.switches}
        self.host_at = {host.address: host.name for host in topology.hosts if topology.links}
        self.memo: dict[Hashable, Any] = {}
        """The candidate trees of the last pass, so that a pass builds only those that are new."""


class GroupKey(NamedTuple):
    job: str
    group: str


@dataclass(frozen=True)
class Member:
    """One host of a group."""

    name: str
    address: str
    udp_port: int
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Group:
    key: GroupKey
    members: tuple[Member, ...]
    """By host index."""
    pinned: bool = False
    """Whether its current grant has to stay exactly as it is."""
    gradient: float = 1.0
    """How much it sums, in any unit that all groups share. It weighs the group's traffic."""


@dataclass(frozen=True)
class Node:
    """A switch that sums for a tree."""

    switch: str
    children: tuple[Neighbour, ...]
    parent: Neighbour | None


@dataclass(frozen=True)
class Shape:
    """Where a group's packets go, before any slots are given."""

    nodes: tuple[Node, ...]
    """The root first."""
    first: tuple[str, ...]
    """By host index, the switch that the host sends to."""
    crossed: frozenset[str]
    """Every switch that the packets pass, summing or not."""
    words: int
    rate: float | None
    """Of the slowest link whose rate is known, in bits a second."""
    round_trip: float
    """Seconds from the farthest host to the root and back."""
    hops: int = field(default=0, compare=False)
    """Links from the farthest host to the root and back."""
    traffic: int = field(default=0, compare=False)
    """Links that the copies of one block cross, up and down."""
    crowding: float = field(default=1.0, compare=False)
    """How many times longer its busiest link takes than one copy does at `rate`."""

    @property
    def switches(self) -> list[str]:
        return [node.switch for node in self.nodes]


@dataclass(frozen=True)
class Tree:
    """One lease on each node of a shape, all of the same size."""

    shape: Shape
    slots: int
    bases: tuple[int, ...]
    """The first slot on each of the shape's nodes."""
    share: float = 1.0
    """The fraction of each tensor that it sums."""
    id: int = field(default=0, compare=False)
    """The leases' id. The scheduler leaves it 0 in a new tree, for the controller to issue."""

    @property
    def blocks(self) -> int:
        """How many it keeps in flight."""
        return self.slots // slots_per_block(self.shape.words)

    def ranges(self) -> dict[str, range]:
        """Its slots, by switch."""
        pairs = zip(self.shape.switches, self.bases, strict=True)
        return {switch: range(base, base + self.slots) for switch, base in pairs}


@dataclass(frozen=True)
class Grant:
    trees: tuple[Tree, ...]
    reason: str
    """Why the group has what it has, in a line for people."""
    saturated: bool = False
    """Whether it has nothing because others hold the room."""


@dataclass(frozen=True)
class Terms:
    """What the policy and the operator ask of the scheduler."""

    weights: Mapping[str, float] = field(default_factory=dict)
    """By job, above 0; 1 if missing. Slots are shared in proportion, up to what a job can use."""
    order: tuple[str, ...] = ()
    """Jobs, the most deserving first; the others follow, by arrival. When not all can stay above
    saturation, the last get none."""
    strict: bool = False
    """Whether each job, in order, takes all that it can use before the next gets any."""
    drained: frozenset[str] = frozenset()
    """Switches that still forward, but take no leases."""
    saturation: float = 0.5
    """A group gets no slots if they would carry less than this fraction of its link rate."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """By job, why it has its weight or place. Ends the reason of each of its grants."""


def slots_per_block(words: int) -> int:
    """The slots that keep one block in flight: two for each of its packets."""
    return 2 * -(-BLOCK_BYTES // (4 * words))
