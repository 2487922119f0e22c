"""The class for each kind of collective."""

from __future__ import annotations

from typing import Any

from hostagent.collectives.collective import Collective, Group
from hostagent.collectives.exact import Barrier, ExactReduction
from hostagent.collectives.sums import Broadcast, Scatter, Sum
from hostagent.ipc.request import Kind

KINDS: dict[Kind, type[Collective]] = {
    Kind.BARRIER: Barrier,
    Kind.EXACT: ExactReduction,
    Kind.SUM: Sum,
    Kind.SCATTER: Scatter,
    Kind.BROADCAST: Broadcast,
}


def view(group: Group, native: Any) -> Collective:
    """Of a `struct collective`."""
    return KINDS[native.request.kind](group, native)
