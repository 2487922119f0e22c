"""What a group is doing on this host, for `switchsum top` and for metrics."""

from __future__ import annotations

import time
from collections.abc import Callable

from controlplane.api import controller_pb2 as pb
from hostagent.collectives.paths import Paths
from hostagent.group.detector import FailureDetector
from hostagent.group.layout import Layout

_SECONDS = 1.0
_REPEAT_SECONDS = 5.0  # a call may be lost, and a restarted controller knows nothing
_MOST_RANKS = 64


class Activity:
    def __init__(
        self,
        layout: Layout,
        detector: FailureDetector,
        paths: Paths,
        publish: Callable[[pb.Activity], None],
    ) -> None:
        self._layout, self._detector, self._paths, self._publish = layout, detector, paths, publish
        self._at, self._bytes = time.monotonic(), 0
        self._last, self._published = pb.Activity(), self._at
        self._absent: set[int] = set()

    def read(self) -> pb.Activity:
        """The counters, as they stand."""
        _, to_switch, to_peers, retransmits = self._paths.counters()
        return pb.Activity(
            path=self._paths.path or "",
            collectives=self._detector.collective,
            switch_bytes=to_switch,
            peer_bytes=to_peers,
            gossip_bytes=self._detector.mesh.gossiped,
            retransmits=retransmits,
            reason=self._paths.reason if self._paths.path == "peer" else "",
        )

    def tick(self) -> None:
        """Call it often. Once a second it publishes the activity, if that has changed."""
        if (now := time.monotonic()) < self._at + _SECONDS:
            return
        activity, detector = self.read(), self._detector
        sent = activity.switch_bytes + activity.peer_bytes + activity.gossip_bytes
        activity.rate = 8 * max(sent - self._bytes, 0) / (now - self._at)
        # While sums come back no heartbeats go, and what they last said is out of date.
        absent = set(detector.absent()) if detector.summed < self._at else set()
        if len(absent) == self._layout.world:
            absent.clear()  # nobody has called the next collective
        if activity.collectives == self._last.collectives:
            late = sorted(absent & self._absent)[:_MOST_RANKS]
            activity.waits_for.extend(map(self._layout.label, late))
        self._at, self._bytes, self._absent = now, sent, absent
        overdue = now > self._published + _REPEAT_SECONDS
        if activity != self._last or (overdue and (activity.waits_for or activity.reason)):
            self._last, self._published = activity, now
            self._publish(activity)
