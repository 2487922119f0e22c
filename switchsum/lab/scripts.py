"""The shell commands that configure a node's network namespace."""

import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

from switchsum.lab.layout import CONTROLLER, Layout

MANAGEMENT_INTERFACE = "mgmt"
NO_IPV6 = (
    "for file in /proc/sys/net/ipv6/conf/*/disable_ipv6; do [ ! -e $file ] || echo 1 > $file; done"
)
AWAIT_CARRIERS = r"""
for attempt in $(seq 200); do
    sed -n 's/^ *\([^ :]*\):.*/link show dev \1/p' /proc/net/dev | ip -batch - |
        grep -q NO-CARRIER || break
    sleep 0.02
done"""
"""The kernel takes up to a second to notice a new link's carrier, and drops packets until then."""

_GSO_BATCH = 72 * 1024
"""The most bytes that one batch of packets stands for on the wire, with every packet's headers."""
_BURST_SECONDS = 0.002
_QUEUE_SECONDS = 0.05
_NEXT_HOP = "169.254.0.1"
"""Stands for whoever is at the other end of a cable. It is never sent."""


def enter(anchor: int | None, directory: Path | None = None) -> list[str]:
    """The prefix that runs a command in the namespaces of process `anchor`, or else in ours."""
    prefix = ["nsenter", f"--target={anchor}", "--net", "--mount", "--uts"] if anchor else []
    return prefix + (["env", f"--chdir={directory}", "--"] if directory else [])


def _batch(tool: str, lines: Iterable[str]) -> str:
    return f"{tool} -batch - <<'END'\n" + "".join(f"{line}\n" for line in lines) + "END"


def _next_hop(interface: str, mac: str) -> str:
    # ARP would stall for a second whenever a link lost it, and the kernel's table of learned
    # neighbours is one for the whole machine, too small for all pairs of 33 hosts.
    return f"neigh replace {_NEXT_HOP} lladdr {mac} dev {interface} nud permanent"


def host(interface: str, address: str, subnet: str, switch_mac: str) -> str:
    """Give a host its address, and send everything for the fabric to its switch."""
    length = subnet.partition("/")[2]
    lines = [
        f"address flush dev {interface}",
        f"address add {address}/{length} dev {interface} noprefixroute",
        _next_hop(interface, switch_mac),
        f"route replace {subnet} via {_NEXT_HOP} dev {interface} onlink src {address}",
    ]
    return _batch("ip", lines)


def router(routes: Iterable[tuple[str, str, str]]) -> list[str]:
    """Give the kernel a switch's routes, each as prefix, interface and next hop's MAC.

    They do nothing until `forwarding` turns them on.
    """
    lines = ["route add blackhole default"]
    for prefix, interface, mac in routes:
        route = f"route replace {prefix} via {_NEXT_HOP} dev {interface} onlink"
        lines += [_next_hop(interface, mac), route]
    any_path = "for file in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 > $file; done"
    return [any_path, _batch("ip", dict.fromkeys(lines))]


def forwarding(on: bool) -> str:
    """Let the kernel forward IPv4, or stop it. A new namespace inherits the machine's setting."""
    return f"echo {int(on)} > /proc/sys/net/ipv4/ip_forward"


def shape(interface: str, rate: float) -> str:
    """Limit what an interface sends to `rate` bits per second, headers included."""
    burst = max(_GSO_BATCH, round(rate / 8 * _BURST_SECONDS))
    queue = min(max(4 * _GSO_BATCH, round(rate / 8 * _QUEUE_SECONDS)), 1 << 30)
    lines = [
        f"qdisc replace dev {interface} root handle 1: htb default 1",
        f"class add dev {interface} parent 1: classid 1:1 htb rate {round(rate)}bit"
        f" burst {burst} cburst {burst} quantum {_GSO_BATCH}",
        f"qdisc add dev {interface} parent 1:1 bfifo limit {queue}",
    ]
    return _batch("tc", lines)


def whole_packets(interface: str) -> str:
    """Make the kernel cut batches into packets, and checksum them, before they leave."""
    return f"ethtool -K {interface} tx off sg off tso off gso off gro off tx-udp-segmentation off"


def single_datagrams(interface: str) -> str:
    """Make the kernel cut UDP batches into packets, for a switch that could not read them."""
    return f"ethtool -K {interface} tx-udp-segmentation off"


def management_hub(layout: Layout, anchors: Mapping[str, int]) -> list[str]:
    """On the controller's node, make a bridge with a cable to every managed node."""
    lines = [f"link add {MANAGEMENT_INTERFACE} type bridge mcast_snooping 0"]
    for index, node in enumerate(layout.nodes):
        if node.management and node.name != CONTROLLER:
            port, peer = f"{MANAGEMENT_INTERFACE}{index}", MANAGEMENT_INTERFACE
            lines += [
                f"link add {port} type veth peer name {peer} netns {anchors[node.name]}",
                f"link set {port} master {MANAGEMENT_INTERFACE} up",
            ]
    return [_batch("ip", lines)]


def managed(address: str, length: int) -> str:
    """Bring up a node's end of the management network."""
    lines = [
        "link set lo up",
        f"address add {address}/{length} dev {MANAGEMENT_INTERFACE}",
        f"link set {MANAGEMENT_INTERFACE} up",
    ]
    return _batch("ip", lines)


def hosts_file(layout: Layout) -> str:
    """An /etc/hosts for the lab. torch looks its peers up by their IPv4-mapped addresses."""
    names = {"127.0.0.1": "localhost"}
    for node in layout.nodes:
        if node.address:
            names |= {node.address: node.name, node.management: f"{node.name}-mgmt"}
        elif node.management:
            names[node.management] = node.name
    return "".join(f"{ip} {name}\n::ffff:{ip} {name}.mapped\n" for ip, name in names.items())


def use_hosts_file(path: Path) -> str:
    """Cover /etc/hosts, in this node's mount namespace only."""
    return f"[ ! -e /etc/hosts ] || mount -n --bind {shlex.quote(str(path))} /etc/hosts"
