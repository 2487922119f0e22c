"""The grants that the controller should have, given the ones that it has."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set

from controlplane.scheduling.model import (
    Fabric,
    Grant,
    Group,
    GroupKey,
    Shape,
    Terms,
    Tree,
    slots_per_block,
)
from controlplane.scheduling.shares import divide, useful_blocks
from controlplane.scheduling.slots import allocate
from controlplane.scheduling.trees import NoTree, find_shape, still_fits


def schedule(
    fabric: Fabric,
    healthy: Set[str],
    groups: Sequence[Group],
    current: Mapping[GroupKey, Grant],
    terms: Terms = Terms(),  # noqa: B008 (frozen)
) -> dict[GroupKey, Grant]:
    """A grant for each of `groups`, which come in order of arrival.

    A group gets one tree or none. Its trees equal its current ones unless they no longer work,
    its share has changed, or they must move to close a gap in a switch's memory.
    """
    held = {g.key: current[g.key].trees for g in groups if g.key in current}
    grants = {g.key: current[g.key] for g in groups if g.pinned and held.get(g.key)}
    pinned: dict[str, list[range]] = defaultdict(list)
    for grant in grants.values():
        for tree in grant.trees:
            for name, slots in tree.ranges().items():
                pinned[name].append(slots)
    room = {
        name: (switch.slots - sum(map(len, pinned[name]))) // slots_per_block(switch.words)
        for name, switch in fabric.switches.items()
        if switch.aggregates and name not in terms.drained
    }

    shapes, causes = _place(fabric, healthy, [g for g in groups if g.key not in grants], held, room)
    grants |= {key: Grant((), cause) for key, cause in causes.items()}
    tenants: dict[str, list[GroupKey]] = defaultdict(list)
    for key, shape in shapes.items():
        for name in shape.switches:
            tenants[name].append(key)
    wants = {key: useful_blocks(shape) for key, shape in shapes.items()}
    offers = _share(wants, tenants, room)
    sizes = {k: min(offers[k].values()) * slots_per_block(shapes[k].words) for k in shapes}

    kept = {
        key: tree.ranges()
        for key in shapes
        for tree in held.get(key, ())[:1]
        if (tree.shape, tree.slots) == (shapes[key], sizes[key])
    }
    ranges = {
        name: allocate(
            fabric.switches[name].slots,
            {key: sizes[key] for key in keys},
            {key: kept[key][name] for key in keys if key in kept},
            pinned[name],
        )
        for name, keys in tenants.items()
    }
    for key, shape in shapes.items():
        if full := [name for name in shape.switches if key not in ranges[name]]:
            grants[key] = Grant((), f"switch {full[0]} has no free range of {sizes[key]} slots yet")
            continue
        trees: tuple[Tree, ...] = (
            Tree(shape, sizes[key], tuple(ranges[name][key].start for name in shape.switches)),
        )
        tightest = min(offers[key], key=offers[key].__getitem__)
        if offers[key][tightest] == wants[key]:
            why = "all that the group can use"
        elif len(tenants[tightest]) == 1:
            why = f"all that {tightest} has"
        else:
            jobs = len({tenant.job for tenant in tenants[tightest]})
            why = f"its share of {tightest}, among {len(tenants[tightest])} groups of {jobs} job"
            why += "s" * (jobs > 1)
        reason = f"{sizes[key]} slots on {_list(shape.switches)}: {why}"
        grants[key] = Grant(held[key] if held.get(key) == trees else trees, reason)
    return grants


def _place(
    fabric: Fabric,
    healthy: Set[str],
    groups: Sequence[Group],
    held: Mapping[GroupKey, tuple[Tree, ...]],
    room: Mapping[str, int],
) -> tuple[dict[GroupKey, Shape], dict[GroupKey, str]]:
    """A shape or a cause for each group, with no more groups on a switch than it has blocks.

    Every job places one group before any places another. Within a turn, holders go first.
    """
    turns: dict[GroupKey, int] = {}
    counts: Counter[str] = Counter()
    for group in sorted(groups, key=lambda group: not held.get(group.key)):
        turns[group.key] = counts[group.key.job]
        counts[group.key.job] += 1
    working = {
        group.key: tree.shape
        for group in groups
        for tree in held.get(group.key, ())[:1]
        if still_fits(fabric, group.members, tree.shape, healthy)
    }
    load = Counter(name for shape in working.values() for name in shape.switches)
    left = dict(room)
    roomy = {name for name in left if left[name] > 0}
    shapes, causes = {}, {}
    for group in sorted(groups, key=lambda group: (turns[group.key], group.key not in working)):
        shape = working.get(group.key)
        if shape is None or not roomy.issuperset(shape.switches):
            try:
                shape = find_shape(fabric, group.members, healthy, roomy, load)
            except NoTree as cause:
                causes[group.key] = str(cause)
                continue
            load.update(shape.switches)
        shapes[group.key] = shape
        for name in shape.switches:
            left[name] -= 1
            if not left[name]:
                roomy.remove(name)
    return shapes, causes


def _share(
    wants: Mapping[GroupKey, int], tenants: Mapping[str, list[GroupKey]], room: Mapping[str, int]
) -> dict[GroupKey, dict[str, int]]:
    """The blocks that each group's switches offer it. It gets the least of them.

    A group that one switch holds back cannot use its share of the others. A second round gives
    that to the groups that can.
    """
    offers: dict[GroupKey, dict[str, int]] = {key: {} for key in wants}
    for _ in range(2):
        before, offers = offers, {key: {} for key in wants}
        for name, keys in tenants.items():
            usable = {}
            for key in keys:
                least = min(before[key].values(), default=wants[key])
                usable[key] = wants[key] if before[key].get(name) == least else least
            for key, blocks in divide(room[name], usable).items():
                offers[key][name] = blocks
    return offers


def _list(names: list[str]) -> str:
    return (
        ", ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1} other switches"
    )
