"""Everything that the agent runs for one process group, put together."""

from __future__ import annotations

import contextlib
import logging

from controlplane.api import controller_pb2 as pb
from controlplane.api.client import Endpoint
from controlplane.api.nic import nominal_rate
from hostagent import threads
from hostagent.collectives.collective import Group
from hostagent.collectives.paths import Paths
from hostagent.control.activity import Activity
from hostagent.control.plans import PlanWatcher
from hostagent.gossip.session import GossipSession
from hostagent.gossip.sessions import GossipSessions
from hostagent.group.detector import FailureDetector
from hostagent.group.layout import GroupError, Layout
from hostagent.group.lobby import Lobby
from hostagent.group.requests import RequestQueue
from hostagent.ipc import messages
from hostagent.ipc.messages import Cause, Join
from hostagent.ipc.request import Path
from hostagent.ipc.signals import Attach
from p4src.protocol import VERSION

log = logging.getLogger(__name__)

_FIRST_PLAN_SECONDS = 5.0


class GroupService:
    def __init__(self, lobby: Lobby, join: Join, controller: Endpoint | None) -> None:
        """Connect to the other hosts. Raises GroupError or OSError."""
        self.name, self.job, self._ranks = lobby.name, join.job, lobby.ranks
        self._layout = layout = Layout(join)
        declines = join.forced in ("peer", "gossip")
        insists = join.forced == "switch" and len(layout.hosts) > 1
        with contextlib.ExitStack() as parts:
            self._requests = requests = RequestQueue(layout, lobby.ranks)
            parts.callback(requests.close)
            streams, _ = lobby.connect(layout, join)
            self._detector = detector = FailureDetector(layout, lobby.ranks, requests, streams)
            address, port = lobby.udp.getsockname()
            request = pb.AttendRequest(
                protocol=VERSION,
                job=join.job,
                group=lobby.name,
                host=layout.index,
                hosts=len(layout.hosts),
                ranks=map(layout.label, layout.local),
                name=layout.here,
                address=address,
                udp_port=port,
                declines=f"SWITCHSUM_PATH is {join.forced}" if declines else "",
                nominal_rate=nominal_rate(address),
                insists=insists,
            )
            self._plans = plans = PlanWatcher(
                controller, request, requests.interrupt, detector.fail
            )
            parts.callback(plans.close)
            self._paths = paths = Paths(
                Group(layout, requests, detector), plans, lobby.udp, self._announce, insists
            )
            parts.callback(paths.close)
            parts.callback(detector.close)
            self.activity = Activity(
                layout, requests, detector, lambda: paths.reason, plans.publish_activity
            )
            self.sessions = GossipSessions(detector.mesh, self._form_session)
            self._parts = parts.pop_all()

    def serve(self) -> None:
        """Return when the group has ended and the ranks have been told why."""
        detector, requests = self._detector, self._requests
        with self._parts:
            with threads.reporting(detector.fail):
                try:
                    detector.start(self._on_beat)
                    for rank in self._ranks.values():
                        rank.send(messages.READY)
                    self._plans.wait(_FIRST_PLAN_SECONDS)
                    self._paths.serve()
                except GroupError as error:
                    detector.stop(str(error), at=requests.number)
            end = detector.end
            assert end is not None
            log.info("job %s: a group has ended: %s", self.job, end.text)
            for number in self._ranks:
                requests.tell(number, end.cause.message(end.text))

    def stop(self, text: str) -> None:
        self._detector.stop(text, Cause.DEATH, at=self._requests.number)

    def _on_beat(self) -> None:
        if self._layout.index == 0:
            self.activity.tick()

    def _form_session(self, attach: Attach) -> GossipSession:
        return GossipSession(attach, self._layout, self._detector, self._paths, self._plans)

    def _announce(self, path: Path, reason: str) -> None:
        if path == Path.SWITCH and self._requests.path == Path.NONE:
            return
        if path == Path.SWITCH:
            text = f"job {self.job} is back on the switch path"
        else:
            text = f"job {self.job} is on the peer path: {reason}"
        log.info("%s", text)
        if 0 in self._ranks:  # the group's first rank speaks for it
            self._requests.tell(0, messages.NOTE + text.encode())
