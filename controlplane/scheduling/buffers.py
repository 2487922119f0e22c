"""Keeps what is in flight towards a server within the buffers of its sockets."""

from collections.abc import Mapping

from controlplane.scheduling.model import Fabric
from controlplane.topology import JoinedCore, Switch
from p4src.protocol import BLOCK_BYTES


def buffer_bytes(switch: Switch) -> int:
    """0 if unknown. The kernel has as much again for its overhead."""
    return switch.buffer_bytes if isinstance(switch, JoinedCore) else 0


def within_buffers(
    fabric: Fabric, most: Mapping[str, int], tenants: Mapping[str, int], hosts: int
) -> dict[str, int]:
    """Lowers the `most` blocks that a group may have on each core.

    Every host's copy of every block may wait in the socket at once, and so may the other tenants'.
    """
    fitting = dict(most)
    for core, blocks in most.items():
        if size := buffer_bytes(fabric.switches[core]):
            fitting[core] = min(blocks, max(size // (BLOCK_BYTES * hosts * tenants[core]), 1))
    return fitting
