"""The counters behind `switchsum.stats()`."""

from __future__ import annotations

from typing import Any


class Counters:
    """One process group's, as its agent last reported them."""

    def __init__(self) -> None:
        self.alive = True
        self.path = "peer"
        self.switch_bytes = self.peer_bytes = self.gossip_bytes = self.retransmits = 0
        self.gossiping = False
        self.distance = 0.0
        _groups.append(self)


_groups: list[Counters] = []


def snapshot() -> dict[str, Any]:
    speaking = [group for group in _groups if group.alive] or _groups
    distances = [group.distance for group in speaking if group.gossiping]
    return {
        "path": "gossip" if distances else speaking[0].path if speaking else None,
        "bytes": {
            "switch": sum(group.switch_bytes for group in _groups),
            "peer": sum(group.peer_bytes for group in _groups),
            "gossip": sum(group.gossip_bytes for group in _groups),
        },
        "retransmits": sum(group.retransmits for group in _groups),
        "distance": max(distances, default=0.0),
    }
