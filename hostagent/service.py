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
from hostagent.control.plans import Attendance
from hostagent.gossip.session import Circle
from hostagent.gossip.sessions import Circles
from hostagent.group.detector import Roster
from hostagent.group.layout import GroupError, Layout
from hostagent.group.requests import Intake
from hostagent.ipc import messages
from hostagent.ipc.connection import Link
from hostagent.ipc.messages import Join, Submit
from hostagent.ipc.signals import Attach
from hostagent.transport.handshake import connect_hosts
from p4src.protocol import VERSION

log = logging.getLogger(__name__)

_MEETING_SECONDS = 30.0
_FIRST_PLAN_SECONDS = 5.0


class Group:
    def __init__(
        self,
        name: str,
        join: Join,
        links: dict[int, Link],
        listeners: list[socket.socket],
        udp: socket.socket,
        controller: Endpoint | None,
    ) -> None:
        """Meet the other hosts. Raises GroupError."""
        self.name, self.job, self._links = name, join.job, links
        self._layout = layout = Layout(join)
        patience = min(join.timeout, _MEETING_SECONDS)
        streams = connect_hosts(layout, listeners, join.key.encode(), patience)
        for listener in listeners:
            listener.close()
        self._roster = Roster(layout, links, streams)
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
        self._attendance = Attendance(controller, request)
        self._paths = Paths(layout, self._roster, self._attendance, udp, self._announce)
        self._intake = Intake(layout, links, self._roster, self._paths.counters)
        self.activity = Activity(
            layout, self._roster, self._paths, self._attendance.publish_activity
        )
        self.circles = Circles(self._roster.mesh, self._form_circle)

    def serve(self) -> None:
        """Return when the group has ended and the ranks have been told why."""
        roster = self._roster
        roster.start(self._on_beat)
        try:
            self._attendance.wait(_FIRST_PLAN_SECONDS)
            # A first collective, for all ranks, adopts the plan and shows whether it works.
            first = Submit(b"init_process_group()", _MEETING_SECONDS)
            roster.submits = dict.fromkeys(self._links, first)
            self._paths.run(Collective(roster.collective, first.description))
            roster.advance()
            self._intake.answer(messages.READY)
            while True:
                roster.check()
                rank = self._intake.only_socket()
                if rank is None or not self._paths.meet(rank):
                    self._paths.run(collective := self._intake.next())
                    self._intake.finish(collective)
                    del collective  # or its memory would stay until the next one
        except GroupError as error:
            roster.stop(str(error))
        except Exception as error:
            log.exception("job %s: a collective failed", self.job)
            roster.stop(f"the agent on {self._layout.here} failed: {error!r}")

        assert roster.end is not None
        log.info("job %s: a group has ended: %s", self.job, roster.end.cause)
        kind = messages.DEATH if roster.end.death else messages.ERROR
        for link in self._links.values():
            link.send(kind + roster.end.cause.encode(), optional=True)
        roster.close()
        self._attendance.close()
        self._paths.close()

    def stop(self, cause: str) -> None:
        self._roster.stop(cause, death=True)

    def _on_beat(self) -> None:
        self._paths.release_result()
        if self._layout.index == 0:
            self.activity.tick()

    def _form_circle(self, attach: Attach) -> Circle:
        return Circle(attach, self._layout, self._roster, self._paths, self._attendance)

    def _announce(self, path: messages.Path, reason: str) -> None:
        if path == "switch":
            text = "is back on the switch path"
        else:
            text = f"is on the peer path: {reason}"
        if path == "peer" or self._paths.path is not None:
            log.info("job %s %s", self.job, text)
            with contextlib.suppress(KeyError):  # the group's first rank speaks for it
                self._links[0].send(messages.NOTE + f"job {self.job} {text}".encode())
