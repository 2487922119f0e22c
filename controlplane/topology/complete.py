"""Checks that a draft is one sound network, and fills in its addresses, MACs and ports."""

from collections import defaultdict
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network

from controlplane.topology.document import LineError
from controlplane.topology.mappings import suggestion
from controlplane.topology.model import (
    DEFAULT_SUBNET,
    MAX_HOSTS,
    MAX_PORT,
    MAX_SWITCHES,
    Host,
    Link,
    Switch,
    Topology,
)
from controlplane.topology.schema import Draft, HostEntry, SwitchEntry


def complete(draft: Draft) -> Topology:
    """Raises LineError."""
    _check_nodes(draft)
    links = _links(draft)
    _check_connected(draft, links)
    _check_pipes(draft, links)
    subnet = _fill_addresses(draft)
    _fill_macs(draft)
    return Topology(
        tuple(Host(**host.model_dump(exclude={"lines"})) for host in draft.hosts),
        tuple(
            Switch(**switch.model_dump(exclude={"lines", "pipes"}), pipes=switch.pipes)
            for switch in draft.switches
        ),
        links,
        str(subnet),
    )


def _is_socket(node: HostEntry) -> bool:
    return isinstance(node, SwitchEntry) and node.socket


def _forwards(node: HostEntry) -> bool:
    return isinstance(node, SwitchEntry) and not node.socket


def _kind(node: HostEntry) -> str:
    return "server" if _is_socket(node) else "switch" if _forwards(node) else "host"


def _wired(draft: Draft) -> list[HostEntry]:
    """The nodes of the network. A socket switch without a link is somewhere beyond it."""
    linked = {name.lower() for link in draft.links for name in (link.a, link.b)}
    nodes = [*draft.hosts, *draft.switches]
    return [node for node in nodes if not _is_socket(node) or node.name.lower() in linked]


def _unique(key: str, what: str, values: Iterable[tuple[HostEntry, str | None]]) -> None:
    seen: dict[str, HostEntry] = {}
    for node, value in values:
        if value is not None and (first := seen.setdefault(value.lower(), node)) is not node:
            raise LineError(
                node.line(key),
                f"duplicate {what} {value!r}: {first.name} on line {first.line(key)} has it too",
            )


def _check_nodes(draft: Draft) -> None:
    hosts, switches = draft.hosts, draft.switches
    if not switches:
        raise LineError(draft.line(), "there are no switches; list them under `switches`")
    if len(hosts) > MAX_HOSTS:
        raise LineError(hosts[MAX_HOSTS].line(), f"more than {MAX_HOSTS} hosts")
    if len(switches) > MAX_SWITCHES:
        raise LineError(switches[MAX_SWITCHES].line(), f"more than {MAX_SWITCHES} switches")
    wired = _wired(draft)
    for switch in switches:
        if switch.socket and not (switch.address or switch in wired):
            cause = "needs an address, or a link to a switch"
            raise LineError(switch.line(), f"socket switch {switch.name} {cause}")
        if switch.socket and not switch.aggregates:
            raise LineError(switch.line(), f"socket switch {switch.name} must aggregate")
    nodes = [*hosts, *switches]
    _unique("name", "name", ((node, node.name) for node in nodes))
    _unique("address", "address", ((n, n.address) for n in wired))
    sockets = ((s, f"{s.address}:{s.udp_port}") for s in switches if s.socket and s.address)
    _unique("address", "socket", sockets)
    _unique("mac", "MAC", ((n, n.mac) for n in wired))
    devices = ((s, f"{s.p4runtime}, device {s.device_id}") for s in switches if s.p4runtime)
    _unique("p4runtime", "P4Runtime server", devices)


def _links(draft: Draft) -> tuple[Link, ...]:
    nodes = {node.name.lower(): node for node in [*draft.hosts, *draft.switches]}
    ports: dict[str, dict[int, int]] = defaultdict(dict)  # by node: port -> line
    linked_hosts: dict[str, int] = {}

    def claim(written: str, port: int | None, line: int) -> HostEntry:
        node = nodes.get(written.lower())
        if node is None:
            hint = suggestion(written.lower(), nodes) or "; list it under hosts or switches"
            raise LineError(line, f"unknown node {written!r}{hint}")
        if not _forwards(node):
            if node.name in linked_hosts:
                first = linked_hosts[node.name]
                raise LineError(
                    line, f"{_kind(node)} {node.name} already has its one link, on line {first}"
                )
            linked_hosts[node.name] = line
        if port is not None:
            if port in ports[node.name]:
                first = ports[node.name][port]
                raise LineError(line, f"duplicate port {node.name}:{port}, first on line {first}")
            ports[node.name][port] = line
        return node

    def fill(node: HostEntry, port: int | None, line: int) -> int:
        if port is None:
            first = int(_forwards(node))
            port = next((p for p in range(first, MAX_PORT + 1) if p not in ports[node.name]), None)
            if port is None:
                raise LineError(line, f"switch {node.name} would need more than {MAX_PORT} ports")
            ports[node.name][port] = line
        return port

    ends = []
    for link in draft.links:
        if link.a.lower() == link.b.lower():
            raise LineError(link.line(), f"this link joins {link.a} to itself")
        a, b = (
            claim(link.a, link.a_port, link.line("a")),
            claim(link.b, link.b_port, link.line("b")),
        )
        if not _forwards(a) and not _forwards(b):
            what = "forward nothing" if _is_socket(a) or _is_socket(b) else "are hosts"
            raise LineError(link.line(), f"{a.name} and {b.name} {what}; link each to a switch")
        ends.append((link, a, b))
    return tuple(
        Link(
            a.name,
            fill(a, link.a_port, link.line()),
            b.name,
            fill(b, link.b_port, link.line()),
            link.rate,
            link.delay,
        )
        for link, a, b in ends
    )


def _check_connected(draft: Draft, links: tuple[Link, ...]) -> None:
    if not links and all(switch.socket for switch in draft.switches):
        return
    nodes = _wired(draft)
    parts = {node.name: {node.name} for node in nodes}
    for link in links:
        small, large = sorted((parts[link.a], parts[link.b]), key=len)
        if small is not large:
            large |= small
            parts.update(dict.fromkeys(small, large))
    anchor = max(nodes, key=lambda node: len(parts[node.name])).name
    for node in nodes:
        alone = len(parts[node.name]) == 1
        if alone or node.name not in parts[anchor]:
            cause = "it has no link" if alone else f"no links lead from it to {anchor}"
            raise LineError(node.line(), f"{_kind(node)} {node.name} is cut off: {cause}")


def _check_pipes(draft: Draft, links: tuple[Link, ...]) -> None:
    known = {s.name: frozenset().union(*s.pipes) for s in draft.switches if s.pipes}
    for link, entry in zip(links, draft.links, strict=True):
        for name, port in (link.a, link.a_port), (link.b, link.b_port):
            if port not in known.get(name, (port,)):
                raise LineError(entry.line(), f"port {name}:{port} is on none of {name}'s pipes")


def _fill_addresses(draft: Draft) -> IPv4Network:
    """Hosts count up from the subnet's start, switches down from its end."""
    nodes = _wired(draft)
    given = {IPv4Address(node.address): node for node in nodes if node.address}
    subnet = IPv4Network(draft.subnet or DEFAULT_SUBNET)
    if given and not draft.subnet:
        subnet = IPv4Network((next(iter(given)), subnet.prefixlen), strict=False)
        while not (min(given) in subnet and max(given) in subnet):
            subnet = subnet.supernet()
    for address, node in given.items():
        if address not in subnet:
            raise LineError(node.line("address"), f"{address} is outside the subnet {subnet}")
    taken = {int(IPv4Address(n.address)) for n in [*draft.hosts, *draft.switches] if n.address}
    numbers = range(int(subnet.network_address) + 1, int(subnet.broadcast_address))
    up, down = iter(numbers), reversed(numbers)
    for node in nodes:
        if node.address is None:
            source = down if isinstance(node, SwitchEntry) else up
            number = next((n for n in source if n not in taken and 0 < n % 256 < 255), None)
            if number is None:
                raise LineError(draft.line("subnet"), f"{subnet} has no room for {node.name}")
            taken.add(number)
            node.address = str(IPv4Address(number))
    return subnet


def _fill_macs(draft: Draft) -> None:
    nodes = [*draft.hosts, *draft.switches]
    taken = {node.mac for node in nodes}
    for node in nodes:
        number = 0x02 << 40 | int(IPv4Address(node.address))
        while node.mac is None:
            if (mac := number.to_bytes(6).hex(":")) not in taken:
                node.mac = mac
                taken.add(mac)
            number += 1 << 32
