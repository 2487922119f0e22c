"""One process group on one host: takes its ranks' collectives in order, and answers them."""

from __future__ import annotations

import contextlib
import logging
import select
import socket
import time

import numpy as np

from controlplane.api import controller_pb2 as pb
from controlplane.api.client import Endpoint
from hostagent import messages, small
from hostagent.attendance import Attendance
from hostagent.collective import Collective
from hostagent.handshake import connect_hosts
from hostagent.layout import GroupError, Layout
from hostagent.link import Link, LinkClosed
from hostagent.messages import Join, Submit
from hostagent.paths import Paths
from hostagent.roster import Roster
from hostagent.tensor import Tensor
from p4src.protocol import VERSION

log = logging.getLogger(__name__)

_MEETING_SECONDS = 30.0
_FIRST_PLAN_SECONDS = 5.0
_PROGRESS_BLOCKS = 1024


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
        self._job, self._links = join.job, links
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
            name=layout.hosts[layout.index].name,
            address=address,
            udp_port=port,
        )
        self._attendance = Attendance(controller, request)
        self._paths = Paths(layout, self._roster, self._attendance, udp, self._announce)
        self._by_descriptor = {link.fileno(): rank for rank, link in links.items()}
        # Gathered payloads come host by host; this is where each rank's lies.
        self._rank_order = np.argsort(np.concatenate(layout.ranks))

    def serve(self) -> None:
        """Return when the group has ended and the ranks have been told why."""
        roster = self._roster
        roster.start(self._paths.release_result)
        try:
            self._attendance.wait(_FIRST_PLAN_SECONDS)
            # A first collective, for all ranks, adopts the plan and shows whether it works.
            first = Submit(b"init_process_group()", _MEETING_SECONDS)
            roster.submits = dict.fromkeys(self._links, first)
            self._paths.run(Collective(roster.collective, first.description))
            self._answer(messages.READY)
            alone = len(self._links) == 1
            while True:
                roster.check()
                if not (alone and self._paths.meet(*self._by_descriptor)):
                    self._serve_one()
        except GroupError as error:
            roster.stop(str(error))
        except Exception as error:
            log.exception("job %s: a collective failed", self._job)
            host = self._layout.hosts[self._layout.index].name
            roster.stop(f"the agent on {host} failed: {error!r}")

        assert roster.end is not None
        log.info("job %s: a group has ended: %s", self._job, roster.end.cause)
        kind = messages.DEATH if roster.end.death else messages.ERROR
        for link in self._links.values():
            link.send(kind + roster.end.cause.encode(), optional=True)
        roster.close()
        self._attendance.close()
        self._paths.close()

    def stop(self, cause: str) -> None:
        self._roster.stop(cause, death=True)

    def _serve_one(self) -> None:
        submits = self._collect()
        first, number = submits[0], self._roster.collective
        if len(submits) > 1:
            pairs = zip(self._layout.local, submits, strict=True)
            self._layout.require_agreement(([rank], s.description) for rank, s in pairs)
            if len({(s.blocks, len(s.payload)) for s in submits}) > 1:
                raise GroupError("ranks on one host gave the same description of different sizes")
        if first.blocks:
            self._paths.run(self._sum_of(submits))
            self._answer(messages.DONE)
            return
        collective = Collective(number, first.description, b"".join([s.payload for s in submits]))
        self._paths.run(collective)
        result = b""
        if first.payload:
            rows = np.frombuffer(collective.gathered, small.DTYPES[first.dtype])
            rows = rows.reshape(self._layout.world, -1)[self._rank_order]
            result = small.reduce_rows(rows, first.operation).tobytes()
        self._answer(messages.DONE, result)

    def _collect(self) -> list[Submit]:
        """Wait until every local rank has submitted its next collective."""
        roster, poll = self._roster, select.poll()
        for descriptor in self._by_descriptor:
            poll.register(descriptor, select.POLLIN)
        while len(roster.submits) < len(self._links):
            roster.check()
            for descriptor, _ in poll.poll():
                rank = self._by_descriptor[descriptor]
                try:
                    submit = self._links[rank].receive_submit()
                except LinkClosed as closed:
                    roster.rank_left(rank, closed.said_goodbye)
                    break
                except ValueError as error:
                    name = self._layout.name([rank])
                    raise GroupError(f"the agent refused {name}: {error}") from None
                if submit is not None:
                    if not roster.submits:
                        roster.since = time.monotonic()
                    roster.submits[rank] = submit
                    poll.unregister(descriptor)
        return [roster.submits[rank] for rank in self._layout.local]

    def _sum_of(self, submits: list[Submit]) -> Collective:
        first, pairs = submits[0], zip(self._layout.local, submits, strict=True)
        buffers = [self._links[rank].buffers[submit.buffer] for rank, submit in pairs]
        tensor = Tensor(buffers, first.blocks, self._layout.world, first.operation == small.AVERAGE)
        told = 0

        def progress() -> None:
            nonlocal told
            if (finished := tensor.finished()) >= told + _PROGRESS_BLOCKS:
                told = finished
                for link in self._links.values():
                    link.send(messages.COUNT.pack(messages.PROGRESS, finished), optional=True)

        return Collective(self._roster.collective, first.description, b"", tensor, progress)

    def _answer(self, kind: bytes, result: bytes = b"") -> None:
        self._roster.advance()
        message = messages.COUNTERS.pack(kind, *self._paths.counters()) + result
        for link in self._links.values():
            link.send(message)

    def _announce(self, path: messages.Path, reason: str) -> None:
        if path == "switch":
            text = "is back on the switch path"
        else:
            text = f"is on the peer path: {reason}"
        if path == "peer" or self._paths.path is not None:
            log.info("job %s %s", self._job, text)
            with contextlib.suppress(KeyError):  # the group's first rank speaks for it
                self._links[0].send(messages.NOTE + f"job {self._job} {text}".encode())
