"""Regular topologies. Hosts are h1, h2, …; switches are s1, s2, …, from the hosts upwards."""

import dataclasses
import re
from collections.abc import Callable

from controlplane.topology.complete import complete
from controlplane.topology.document import LineError
from controlplane.topology.model import MAX_HOSTS, MAX_PORT, MAX_SWITCHES, Topology, TopologyError
from controlplane.topology.schema import Draft, HostEntry, LinkEntry, SwitchEntry

FORMS = "star:HOSTS, leafspine:SPINESxLEAVESxHOSTS_PER_LEAF, fattree:K or a YAML or JSON file"


def _draft(hosts: int, switches: int, ports: int, per_leaf: int) -> Draft:
    """The nodes, with each host linked to its leaf."""
    sizes = (hosts, MAX_HOSTS, "hosts"), (switches, MAX_SWITCHES, "switches")
    for count, limit, what in (*sizes, (ports, MAX_PORT, "ports on a switch")):
        if count > limit:
            raise TopologyError(f"that makes {count} {what}; the limit is {limit}")
    return Draft(
        hosts=[HostEntry(name=f"h{i + 1}") for i in range(hosts)],
        switches=[SwitchEntry(name=f"s{i + 1}") for i in range(switches)],
        links=[LinkEntry(a=f"h{i + 1}", b=f"s{i // per_leaf + 1}") for i in range(hosts)],
    )


def _trunk(lower: int, upper: int) -> LinkEntry:
    return LinkEntry(a=f"s{lower + 1}", b=f"s{upper + 1}")


def _star(hosts: int) -> Draft:
    return _draft(hosts, 1, hosts, hosts)


def _leafspine(spines: int, leaves: int, per_leaf: int) -> Draft:
    draft = _draft(leaves * per_leaf, leaves + spines, max(leaves, per_leaf + spines), per_leaf)
    draft.links += [_trunk(leaf, leaves + s) for leaf in range(leaves) for s in range(spines)]
    return draft


def _fattree(k: int) -> Draft:
    if k % 2:
        raise TopologyError("a fat tree's K, the ports on each switch, must be even")
    half = k // 2
    tier = k * half
    draft = _draft(tier * half, 2 * tier + half * half, k, half)
    places = [divmod(index, half) for index in range(tier)]
    for pod, i in places:
        draft.links += [_trunk(pod * half + i, tier + pod * half + j) for j in range(half)]
    for pod, i in places:
        draft.links += [_trunk(tier + pod * half + i, 2 * tier + i * half + j) for j in range(half)]
    return draft


_GENERATORS: dict[str, tuple[Callable[..., Draft], str]] = {
    "star": (_star, "4"),
    "leafspine": (_leafspine, "2x2x4"),
    "fattree": (_fattree, "4"),
}


def generate(spec: str) -> Draft | None:
    """The draft for `spec`, or None if it names no generator. Raises TopologyError."""
    kind, _, argument = spec.lower().partition(":")
    kind = re.sub(r"[-_\s]", "", kind)
    if kind not in _GENERATORS:
        return None
    generator, example = _GENERATORS[kind]
    sizes = [size.strip() for size in re.split("[x×]", argument)]
    if len(sizes) != len(example.split("x")) or not all(
        re.fullmatch("0*[1-9][0-9]{0,8}", size) for size in sizes
    ):
        raise TopologyError(f"write it like {kind}:{example}, with whole numbers from 1")
    return generator(*map(int, sizes))


def with_servers(topology: Topology, count: int) -> Topology:
    """Add server1, server2, … to the hosts' switches by turns, each on a link like a host's there.

    The switches only forward from then on. Raises TopologyError.
    """
    hosts = {host.name for host in topology.hosts}
    like = {
        leaf: link
        for link in reversed(topology.links)
        for host, leaf in ((link.a, link.b), (link.b, link.a))
        if host in hosts
    }
    if not (leaves := [switch.name for switch in topology.switches if switch.name in like]):
        raise TopologyError("--servers needs a topology whose hosts have links")
    places = {f"server{i + 1}": leaves[i % len(leaves)] for i in range(count)}
    switches = [dataclasses.replace(s, aggregates=s.socket) for s in topology.switches]
    draft = Draft(
        subnet=topology.subnet,
        hosts=[HostEntry.model_construct(**vars(host)) for host in topology.hosts],
        switches=[SwitchEntry.model_construct(**vars(switch)) for switch in switches],
        links=[LinkEntry.model_construct(**vars(link)) for link in topology.links],
    )
    for name, leaf in places.items():
        draft.switches.append(SwitchEntry(name=name, socket=True))
        settings = {"rate": like[leaf].rate, "delay": like[leaf].delay}
        draft.links.append(LinkEntry(a=name, b=leaf).model_copy(update=settings))
    try:
        return complete(draft)
    except LineError as error:
        raise TopologyError(f"--servers {count}: {error}") from None
