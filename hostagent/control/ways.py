"""Keeps open the ways from this host to its group's servers, and finds out why one is shut.

A way to a server of `serve` is tried before its first use, since it has to be bound anyway. One to
a switch is tried after a stall. The controller hears of an obstacle and plans around it, and hears
again when a try in the background finds it gone.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from controlplane.api import controller_pb2 as pb
from controlplane.api.client import Client, ControllerError, Endpoint
from controlplane.api.obstacles import Obstacle, Target
from hostagent import threads
from hostagent.ipc import probe, udp
from hostagent.ipc.bindings import Bindings
from hostagent.ipc.ports import Ports, PortsError
from p4src.binding import RENEWAL_SECONDS

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 16.0  # between two tries of a way that is shut
_RELEASE_SECONDS = 1.0
# Of what a probe finds, these are certain to last. The rest may be a switch that restarts.
_LASTING = pb.TOO_LARGE, pb.UNANSWERED, pb.TRANSLATED


class Origin(NamedTuple):
    """Where a group's packets leave this host."""

    udp: socket.socket
    ports: Ports | None


@dataclass(eq=False)
class _Way:
    tree: pb.Tree
    reported: Obstacle | None
    """What the controller believes; None if that is unknown."""
    obstacle: Obstacle | None = None
    """None until the first try is over."""
    task: asyncio.Task[None] | None = None


_Key = tuple[str, int, str]


class Ways:
    """It belongs to the link's thread. Any other may call `await_port`."""

    def __init__(
        self,
        origin: Origin,
        endpoint: Endpoint,
        host: pb.AttendRequest,
        report: Callable[[pb.ObstructRequest], Awaitable[None]],
        changed: Callable[[], None],
        failed: threads.Failed,
    ) -> None:
        """`report` raises ControllerError. `changed` is called after each try."""
        self._origin, self._endpoint, self._host = origin, endpoint, host
        self._report, self._changed, self._failed = report, changed, failed
        self._ways: dict[_Key, _Way] = {}
        self._planned: set[_Key] = set()
        self._bindings: Bindings | None = None
        self._closed = False
        self._released = threading.Event()

    def await_port(self) -> None:
        """Wait until `close` has freed the group's port, if the next group may need that one."""
        if self._bindings is not None and self._origin.ports is not None:
            self._released.wait(_RELEASE_SECONDS)

    def close(self) -> None:
        self._closed = True
        for way in self._ways.values():
            if way.task is not None:
                way.task.cancel()
        self._ways.clear()
        if self._bindings is not None:
            self._bindings.close()
        self._released.set()

    def follow(self, trees: Iterable[pb.Tree]) -> None:
        """Those of a new plan."""
        planned = {_key(tree): tree for tree in trees}
        self._planned = set(planned)
        wary = any(way.obstacle for way in self._ways.values())
        for key, tree in planned.items():
            if (way := self._ways.get(key)) is None:
                if tree.HasField("ticket") or wary:
                    self._start(tree)
            elif way.obstacle or way.tree.ticket != tree.ticket:
                self._start(tree)

    def suspect(self, trees: Iterable[pb.Tree]) -> None:
        """Try these again, as sums through them have stalled."""
        for key, tree in {_key(tree): tree for tree in trees}.items():
            if (way := self._ways.get(key)) is None:
                self._start(tree)
            elif way.obstacle == pb.NO_OBSTACLE:
                self._start(way.tree)

    def doubted(self, trees: Iterable[pb.Tree]) -> pb.Tree | None:
        """One of them whose way is shut, or is being tried."""
        ways = (self._ways.get(_key(tree)) for tree in trees)
        return next((way.tree for way in ways if way and way.obstacle != pb.NO_OBSTACLE), None)

    def _start(self, tree: pb.Tree) -> None:
        if self._closed:
            return
        if (old := self._ways.get(_key(tree))) and old.task is not None:
            old.task.cancel()
        innocent = old is None or (old.reported == pb.NO_OBSTACLE and not old.obstacle)
        way = self._ways[_key(tree)] = _Way(tree, pb.NO_OBSTACLE if innocent else None)
        way.task = asyncio.create_task(self._keep(way))

    async def _keep(self, way: _Way) -> None:
        tree, pause = way.tree, _FIRST_PAUSE
        with threads.reporting(self._failed):
            while True:
                way.obstacle = await (self._bind if tree.HasField("ticket") else self._probe)(tree)
                self._changed()
                if way.obstacle != way.reported:
                    await self._tell(way, way.obstacle)
                if way.obstacle == way.reported == pb.NO_OBSTACLE:
                    break
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            while tree.HasField("ticket"):
                await asyncio.sleep(RENEWAL_SECONDS)
                if _key(tree) not in self._planned:
                    del self._ways[_key(tree)]
                    return
                await self._bind(tree, full_size=False)

    async def _tell(self, way: _Way, obstacle: Obstacle) -> None:
        host, tree, way.reported = self._host, way.tree, None
        request = pb.ObstructRequest(
            job=host.job, group=host.group, host=host.host, switch=tree.root, obstacle=obstacle
        )
        request.key = tree.ticket.key
        with contextlib.suppress(ControllerError):
            await self._report(request)
            way.reported = obstacle

    async def _bind(self, tree: pb.Tree, full_size: bool = True) -> Obstacle:
        if self._bindings is None:
            self._bindings = Bindings(self._origin.udp)
        target = Target(tree.switch, tree.address, tree.udp_port, tree.words)
        return await self._bindings.bind(target, tree.ticket, full_size)

    async def _probe(self, tree: pb.Tree) -> Obstacle:
        found: Future[Obstacle] = Future()
        found.set_running_or_notify_cancel()
        try:
            threads.start(
                "probe", lambda: found.set_result(self._locate(tree.root)), found.set_exception
            )
        except threads.OutOfThreads:
            return pb.NO_OBSTACLE
        obstacle = await asyncio.wrap_future(found)
        return obstacle if obstacle in _LASTING else pb.NO_OBSTACLE

    def _locate(self, switch: str) -> Obstacle:
        """On a thread of its own. What it cannot try counts as open."""
        job, address, ports = self._host.job, self._host.address, self._origin.ports
        try:
            with (
                udp.open_socket(address, ports) as sender,
                udp.open_socket(address, ports) as receiver,
                Client(self._endpoint) as client,
                contextlib.closing(
                    client.probe(probe.request(job, switch, address, sender, receiver))
                ) as replies,
            ):
                if (reply := next(replies)).fault:
                    return pb.NO_OBSTACLE
                trial = probe.Probe(sender, receiver, reply, replies)
                return pb.NO_OBSTACLE if trial.round_trips() else trial.locate()
        except (ControllerError, PortsError):
            return pb.NO_OBSTACLE
        except OSError as error:
            return udp.obstacle_of(error)


def _key(tree: pb.Tree) -> _Key:
    """A server's core may come back under another name."""
    return tree.address, tree.udp_port, "" if tree.HasField("ticket") else tree.root
