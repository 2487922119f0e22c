"""Shortest paths, spread over equal-cost links by destination. A function of the topology alone."""

from collections.abc import Iterator
from typing import NamedTuple

from controlplane.entries import Route
from controlplane.topology import Host, Link, Switch, Topology


class Hop(NamedTuple):
    """A link, seen from one end."""

    port: int
    peer: str
    peer_port: int
    link: Link


class _Fan(NamedTuple):
    """Every switch's shortest ways to one switch."""

    distance: dict[str, int]
    hops: dict[str, list[Hop]]
    stride: dict[str, int]
    """The product of the choices made further out. Dividing a destination's number by it makes a
    switch's choice independent of theirs, without which a fat tree would use few of its cores."""


class Routing:
    """Answers for hosts and for switches that have links. It computes what is asked, once."""

    def __init__(self, topology: Topology) -> None:
        self.hosts = {host.name: host for host in topology.hosts}
        self.switches = {s.name: s for s in topology.switches if not s.socket}
        self._nodes: dict[str, Host | Switch] = {**self.hosts, **self.switches}
        self._numbers = {name: number for number, name in enumerate(self._nodes)}
        self._trunks: dict[str, list[Hop]] = {name: [] for name in self.switches}
        self._uplinks: dict[str, Hop] = {}
        self._fans: dict[str, _Fan] = {}
        for link in topology.links:
            for node, hop in (
                (link.a, Hop(link.a_port, link.b, link.b_port, link)),
                (link.b, Hop(link.b_port, link.a, link.a_port, link)),
            ):
                if node in self.hosts:
                    self._uplinks[node] = hop
                elif hop.peer in self.switches:
                    self._trunks[node].append(hop)

    def leaf(self, node: str) -> str:
        """A host's switch, or the switch itself."""
        return self._uplinks[node].peer if node in self._uplinks else node

    def distances(self, switch: str) -> dict[str, int]:
        """Links between `switch` and every switch."""
        return self._fan(switch).distance

    def choices(self, node: str, destination: str) -> list[Hop]:
        """The first hop of every shortest path, the route's own first."""
        route = self.hop(node, destination)
        others = self._fan(self.leaf(destination)).hops.get(node, [])
        return [route, *(hop for hop in others if hop is not route)]

    def hop(self, node: str, destination: str) -> Hop:
        """Where `node` sends a packet for `destination`."""
        if node in self._uplinks:
            return self._uplinks[node]
        leaf = self.leaf(destination)
        if node == leaf:
            up = self._uplinks[destination]
            return Hop(up.peer_port, destination, up.port, up.link)
        fan = self._fan(leaf)
        hops = fan.hops[node]
        return hops[self._numbers[destination] // fan.stride[node] % len(hops)]

    def path(self, first: Hop, destination: str) -> Iterator[Hop]:
        """`first`, and the hops that the routes add to it."""
        hop = first
        yield hop
        while hop.peer != destination:
            hop = self.hop(hop.peer, destination)
            yield hop

    def next_mac(self, first: Hop, destination: str) -> str:
        """The MAC for a frame that leaves by `first`: the next node's, looking through bridges."""
        node = self._nodes[first.peer]
        while isinstance(node, Switch) and node.bridges and node.name != destination:
            node = self._nodes[self.hop(node.name, destination).peer]
        return node.mac

    def table(self, switch: str) -> list[Route]:
        """A switch's routes to every host and every other switch. A socket switch has none."""
        routes = []
        for name, node in self._nodes.items() if switch in self.switches else ():
            if name != switch:
                hop = self.hop(switch, name)
                routes.append(Route(f"{node.address}/32", hop.port, self.next_mac(hop, name)))
        return routes

    def _fan(self, target: str) -> _Fan:
        if target not in self._fans:
            distance, order = {target: 0}, [target]
            hops: dict[str, list[Hop]] = {}
            for node in order:
                nearer, here = hops.setdefault(node, []), distance[node]
                for hop in self._trunks[node]:
                    if hop.peer not in distance:
                        distance[hop.peer] = here + 1
                        order.append(hop.peer)
                    elif distance[hop.peer] < here:
                        nearer.append(hop)
            stride = dict.fromkeys(order, 1)
            for node in reversed(order):
                onward = stride[node] * len(hops[node])
                if onward >= len(self._nodes):
                    onward = 1  # the number's digits are used up: start on them again
                for hop in hops[node]:
                    if stride[hop.peer] < onward:
                        stride[hop.peer] = onward
            self._fans[target] = _Fan(distance, hops, stride)
        return self._fans[target]
