"""One process group on one host: takes its ranks' collectives in order, and answers them."""

from __future__ import annotations

import contextlib
import logging
import socket

from controlplane.api import controller_pb2 as pb
from controlplane.api.client import Endpoint
from hostagent.collectives.collective import Collective
from hostagent.collectives.paths import Paths
from hostagent.control.activity import Activity
from hostagent.control.plans import PlanWatcher
from hostagent.gossip.session import GossipSession
from hostagent.gossip.sessions import GossipSessions
from hostagent.group.detector import FailureDetector
from hostagent.group.layout import GroupError, Layout
from hostagent.group.requests import RequestQueue
from hostagent.ipc import messages
from hostagent.ipc.connection import RankConnection
from hostagent.ipc.messages import Join, Submit
from hostagent.ipc.signals import Attach
from hostagent.transport.handshake import connect_hosts
from p4src.protocol import VERSION

log = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 30.0
_FIRST_PLAN_SECONDS = 5.0


class Group:
    def __init__(
        self,
        name: str,
        join: Join,
        links: dict[int, RankConnection],
        listeners: list[socket.socket],
        udp: socket.socket,
        controller: Endpoint | None,
    ) -> None:
        """Meet the other hosts. Raises GroupError."""
        self.name, self.job, self._links = name, join.job, links
        self._layout = layout = Layout(join)
        patience = min(join.timeout, _HANDSHAKE_SECONDS)
        streams = connect_hosts(layout, listeners, join.key.encode(), patience)
        for listener in listeners:
            listener.close()
        self._detector = FailureDetector(layout, links, streams)
        address, port = udp.getsockname()
        request = pb.AttendRequest(
            protocol=VERSION,
            job=join.job,
            group=name,
            host=layout.index,
            hosts=len(layout.hosts),
            ranks=map(layout.label, layout.local),
            name=layout.here,
            address=address,
            udp_port=port,
            declines=f"SWITCHSUM_PATH is {join.forced}" if join.forced else "",
        )
        self._plans = PlanWatcher(controller, request)
        self._paths = Paths(layout, self._detector, self._plans, udp, self._announce)
        self._requests = RequestQueue(layout, links, self._detector, self._paths.counters)
        self.activity = Activity(layout, self._detector, self._paths, self._plans.publish_activity)
        self.sessions = GossipSessions(self._detector.mesh, self._form_session)

    def serve(self) -> None:
        """Return when the group has ended and the ranks have been told why."""
        detector = self._detector
        detector.start(self._on_beat)
        try:
            self._plans.wait(_FIRST_PLAN_SECONDS)
            # A first collective, for all ranks, adopts the plan and shows whether it works.
            first = Submit(b"init_process_group()", _HANDSHAKE_SECONDS)
            detector.submits = dict.fromkeys(self._links, first)
            self._paths.run(Collective(detector.collective, first.description))
            detector.advance()
            self._requests.answer(messages.READY)
            while True:
                detector.check()
                rank = self._requests.only_socket()
                if rank is None or not self._paths.meet(rank):
                    self._paths.run(collective := self._requests.next())
                    self._requests.finish(collective)
                    del collective  # or its memory would stay until the next one
        except GroupError as error:
            detector.stop(str(error))
        except Exception as error:
            log.exception("job %s: a collective failed", self.job)
            detector.stop(f"the agent on {self._layout.here} failed: {error!r}")

        assert detector.end is not None
        log.info("job %s: a group has ended: %s", self.job, detector.end.cause)
        kind = messages.DEATH if detector.end.death else messages.ERROR
        for link in self._links.values():
            link.send(kind + detector.end.cause.encode(), optional=True)
        detector.close()
        self._plans.close()
        self._paths.close()

    def stop(self, cause: str) -> None:
        self._detector.stop(cause, death=True)

    def _on_beat(self) -> None:
        self._paths.release_result()
        if self._layout.index == 0:
            self.activity.tick()

    def _form_session(self, attach: Attach) -> GossipSession:
        return GossipSession(attach, self._layout, self._detector, self._paths, self._plans)

    def _announce(self, path: messages.Path, reason: str) -> None:
        if path == "switch":
            text = "is back on the switch path"
        else:
            text = f"is on the peer path: {reason}"
        if path == "peer" or self._paths.path is not None:
            log.info("job %s %s", self.job, text)
            with contextlib.suppress(KeyError):  # the group's first rank speaks for it
                self._links[0].send(messages.NOTE + f"job {self.job} {text}".encode())
