"""Keeps the leases on each switch within the sizes of its tables."""

from collections import Counter
from collections.abc import Iterable

from controlplane.scheduling.model import Fabric, Grant, GroupKey

_KEPT_FOR_PROBES = 1 / 64  # of each table, so that the doctor can still look at a full switch


def _room(size: int) -> int:
    return size - int(size * _KEPT_FOR_PROBES)


def missing_routes(fabric: Fabric, switch: str) -> str:
    """What its routing table has no room for, in a line. Empty if all fits."""
    if not (names := sorted(fabric.unrouted(switch))):
        return ""
    return (
        f"its routing table of {fabric.table_sizes[switch].routes} entries has no room for "
        f"{', '.join(names[:4])}{f' and {len(names) - 4} more' * (len(names) > 4)}; number the "
        "hosts of each rack in one range, or build the P4 program with more ROUTES"
    )


def overflowing(
    fabric: Fabric, grants: Iterable[tuple[GroupKey, Grant]]
) -> dict[GroupKey, dict[str, str]]:
    """For each group that does not fit behind those before it: the switches, each with why."""
    used, found = Counter[tuple[str, str]](), {}
    for key, grant in grants:
        needs = Counter[tuple[str, str]]()
        for node in (node for tree in grant.trees for node in tree.shape.nodes):
            needs[node.switch, "leases"] += 1
            needs[node.switch, "senders"] += len(node.children) + (node.parent is not None)
        full = {}
        for (switch, table), count in needs.items():
            sizes = fabric.table_sizes.get(switch)
            if sizes and count > (free := _room(getattr(sizes, table)) - used[switch, table]):
                full[switch] = (
                    f"the table of {table} on switch {switch} is full: the group needs {count} "
                    f"entries, and {max(free, 0)} of {getattr(sizes, table)} are free"
                )
        if full:
            found[key] = full
        else:
            used += needs
    return found
