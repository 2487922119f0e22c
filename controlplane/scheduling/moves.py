"""From the blocks that groups hold to those that they are due, with few groups moved."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from controlplane.placement.windows import Demand, Option, place, take, top_up, total_cost
from controlplane.scheduling.candidates import Candidate, Menu
from controlplane.scheduling.model import Group, GroupKey, Terms
from controlplane.scheduling.shares import Claim, Holding, divide
from controlplane.scheduling.sizes import switch_share

DEAD_BAND = 1.2  # a group keeps what it holds while that is within this factor of its due
_NEAR = 1.15  # a group that moves comes this close, so that it does not land on the band's edge
_WORTH_A_MOVE = 0.85  # of its traffic


def size(holding: Holding) -> int:
    return sum(holding.values())


def demand(group: Group, menu: Menu, blocks: int) -> tuple[Demand, list[Candidate]]:
    """What GOAT is asked for a group with this many blocks, and the tree of each option.

    A ring of neighbours can cross fewer links than a tree, but loads each host's link up to twice
    as much. So the peer path costs the dearest tree's traffic on top of its own.
    """
    trees = [tree for tree in menu.candidates if blocks <= menu.needed or not tree.reserve]
    unit = group.gradient * switch_share(blocks, menu.needed, len(group.members)) / blocks
    # Slower trees come after the others, whatever their traffic.
    floor = max(tree.shape.traffic for tree in trees if not tree.reserve) + 1
    options = tuple(
        Option(tree.switches, unit * max(tree.shape.traffic, floor * tree.reserve), tree.most)
        for tree in trees
    )
    fallback = unit * menu.peer_traffic + max(option.cost for option in options)
    return Demand(blocks, options, fallback, math.ceil(trees[0].shape.crowding)), trees


class Moves:
    def __init__(
        self,
        groups: Sequence[Group],
        claims: Sequence[Claim],
        room: Mapping[str, int],
        terms: Terms,
        pinned: Mapping[str, int],
    ) -> None:
        """`pinned` has the blocks that jobs hold outside of `room`."""
        self._groups = {group.key: group for group in groups}
        self._claims = {claim.key: claim for claim in claims}
        self._room, self._terms = room, terms
        self._ideal = divide(claims, room, terms, pinned)
        self.due = {key: size(holding) for key, holding in self._ideal.items()}
        """By group. It does not depend on what groups hold, so a settled plan stays settled."""

    def settle(self, held: Mapping[GroupKey, Holding], seed: int) -> dict[GroupKey, Holding]:
        """What each group with a due should hold. `held` is in the order of the groups' slots."""
        kept = {key: held[key] for key in held if self._close(key, size(held[key]), DEAD_BAND)}
        fitting = self._make_room(kept)
        holdings = kept | self._place(fitting, kept, seed)
        left = self._left(holdings.values())
        while sum(self._improve(key, holdings, left) for key in holdings):
            pass
        return holdings

    def _close(self, key: GroupKey, blocks: int, factor: float) -> bool:
        claim, due = self._claims[key], self.due[key]
        return max(claim.least, due / factor) <= blocks <= min(claim.most, due * factor)

    def _left(self, holdings: Iterable[Holding]) -> dict[str, int]:
        left = dict(self._room)
        for holding in holdings:
            for tree, blocks in holding.items():
                take(left, tree.switches, blocks)
        return left

    def _make_room(self, kept: dict[GroupKey, Holding]) -> dict[GroupKey, Holding]:
        """Take groups out of `kept` until those outside of it fit. Returns one way that they do."""
        released = 0
        while True:
            moving = [
                dataclasses.replace(claim, most=self.due[key])
                for key, claim in self._claims.items()
                if self.due[key] and key not in kept
            ]
            # Their dues already reflect the terms, so they fall short of them in proportion.
            weights: Counter[str] = Counter()
            for claim in moving:
                weights[claim.key.job] += claim.most
            terms = Terms(weights, self._terms.order)
            fitting = divide(moving, self._left(kept.values()), terms, {})
            short = [c for c in moving if not self._close(c.key, size(fitting[c.key]), _NEAR)]
            if not short:
                return fitting
            in_the_way = self._in_the_way(short, kept) or self._in_the_way(moving, kept)
            if not in_the_way:
                return {claim.key: self._ideal[claim.key] for claim in moving}
            for key in in_the_way[: 1 + released // 4]:
                del kept[key]
                released += 1

    def _in_the_way(
        self, claims: Sequence[Claim], kept: Mapping[GroupKey, Holding]
    ) -> list[GroupKey]:
        """The groups on switches that the claims could use: those on full ones, richest first."""
        trees = [(tree, claim) for claim in claims for tree in claim.menu.candidates]
        wanted = {switch for tree, _ in trees for switch in tree.switches}
        left = self._left(kept.values())
        lacking = {
            switch
            for tree, claim in trees
            for switch in tree.switches
            if not tree.reserve and left[switch] < claim.most
        }
        on = {key: {switch for tree in kept[key] for switch in tree.switches} for key in kept}
        return sorted(
            (key for key in kept if on[key] & wanted),
            key=lambda key: (not on[key] & lacking, -round(size(kept[key]) / self.due[key], 1)),
        )

    def _demand(self, key: GroupKey, blocks: int) -> tuple[Demand, list[Candidate]]:
        return demand(self._groups[key], self._claims[key].menu, blocks)

    def _place(
        self, fitting: Mapping[GroupKey, Holding], kept: Mapping[GroupKey, Holding], seed: int
    ) -> dict[GroupKey, Holding]:
        """As many blocks as in `fitting`, on the trees with the least traffic."""
        asked = {key: self._demand(key, size(holding)) for key, holding in fitting.items()}
        demands = [each for each, _ in asked.values()]
        known = [[fitting[key].get(tree, 0) for tree in asked[key][1]] for key in asked]
        load = Counter(s for holding in kept.values() for tree in holding for s in tree.switches)
        # The shares are settled: no saving in traffic may send a group's blocks to the peer path.
        dearest = 100 * max((each.fallback for each in demands), default=0)
        firm = [dataclasses.replace(each, fallback=dearest) for each in demands]
        found = place(firm, self._left(kept.values()), seed, load)
        whole = all(
            self._close(key, sum(row), _NEAR) for key, row in zip(asked, found, strict=True)
        )
        if not whole or total_cost(demands, known) < _WORTH_A_MOVE * total_cost(demands, found):
            found = known
        return {key: _holding(asked[key][1], row) for key, row in zip(asked, found, strict=True)}

    def _improve(
        self, key: GroupKey, holdings: dict[GroupKey, Holding], left: dict[str, int]
    ) -> bool:
        """Move a group if free slots would save much of its traffic, as after an undrain."""
        holding = holdings[key]
        asked, trees = self._demand(key, size(holding))
        unit = asked.options[0].cost / trees[0].shape.traffic
        costs = {tree: option.cost for tree, option in zip(trees, asked.options, strict=True)}
        now = sum(n * costs.get(tree, unit * tree.shape.traffic) for tree, n in holding.items())
        if min(costs.values()) * asked.size >= _WORTH_A_MOVE * now:
            return False
        after, blocks = dict(left), [0] * len(trees)
        for tree, count in holding.items():
            take(after, tree.switches, -count)
        top_up(asked, blocks, after)
        if sum(blocks) < asked.size or asked.cost(blocks) >= _WORTH_A_MOVE * now:
            return False
        holdings[key] = _holding(trees, blocks)
        left.update(after)
        return True


def _holding(trees: Sequence[Candidate], blocks: Sequence[int]) -> Holding:
    return {tree: count for tree, count in zip(trees, blocks, strict=True) if count}
