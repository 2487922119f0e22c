"""What to tell people about an obstacle on the way from a host to a switch or server."""

from typing import NamedTuple, TypeAlias

from controlplane.api import controller_pb2 as pb
from controlplane.api.nic import with_port
from p4src.protocol import HEADER_BYTES

Obstacle: TypeAlias = "pb.Obstacle.ValueType"

_IPV4_AND_UDP, _IPV6_AND_UDP = 28, 48


class Target(NamedTuple):
    """A switch, or a core of a server."""

    name: str
    address: str
    udp_port: int
    words: int

    @property
    def payload_bytes(self) -> int:
        return HEADER_BYTES + 4 * self.words

    @property
    def packet_bytes(self) -> int:
        return self.payload_bytes + (_IPV6_AND_UDP if ":" in self.address else _IPV4_AND_UDP)

    def __str__(self) -> str:
        return f"{self.name} ({with_port(self.address, self.udp_port)})"


def explain(obstacle: Obstacle, host: str, target: Target) -> tuple[str, str]:
    """What happens, and the cure."""
    port, size = target.udp_port, target.packet_bytes
    family = "IPv6" if ":" in target.address else "IPv4"
    return {
        pb.NO_ROUTE: (
            f"{host} has no {family} route to {target}",
            f"add one (ip route add {target.address} ...), or give it an address that hosts reach",
        ),
        pb.FORBIDDEN: (
            f"the firewall of {host} lets nothing out to {target}",
            f"allow UDP out to port {port}",
        ),
        pb.TOO_LARGE: (
            f"large packets vanish between {host} and {target}: short ones pass, and those of "
            f"{size} bytes do not",
            f"raise the MTU of every link and tunnel on the way to {size} or more",
        ),
        pb.UNREACHED: (
            f"nothing reaches {target} from {host}",
            f"check `ip route get {target.address}`, the cable, and firewalls on the way",
        ),
        pb.UNANSWERED: (
            f"large packets vanish on the way back from {target} to {host}: it gets the host's, "
            f"and its answers of {size} bytes do not arrive",
            f"allow UDP in from port {port}, and check the MTU on the way and the topology's `mac`",
        ),
        pb.TRANSLATED: (
            f"{target} gets the packets of {host} on another port or from another address",
            "correct the topology's ports; behind NAT, use a server of `switchsum serve`",
        ),
        pb.SILENT: (
            f"{target} does not answer {host}",
            f"allow UDP to port {port}, and its answers, in every firewall on the way; a server "
            "behind NAT needs that port forwarded, and `serve --advertise`",
        ),
        pb.UNBOUND: (
            f"{target} challenges {host}, and does not accept its answer",
            "check that no other server has that address, and that NAT keeps a flow's port",
        ),
    }[obstacle]
