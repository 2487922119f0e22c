"""Makes all the connections between a group's agents, at the same time.

A host calls the hosts before it, and answers those after it. Each pair gets a connection for the
mesh and one for data on the fabric, and the same on the spare route if both have an address there.
The caller decides whether the spare has worked, and says so on the fabric.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import logging
import os
import socket
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from hostagent.ipc.connection import OUT_OF_DESCRIPTORS
from hostagent.ipc.messages import Host
from hostagent.transport import loop
from hostagent.transport.handshake import (
    UNEXPECTED,
    Handshake,
    HandshakeError,
    Purpose,
    read_exactly,
)

log = logging.getLogger(__name__)

T = TypeVar("T")
Sockets = dict[int, list[socket.socket]]  # for each other host, the best route first
_Pair = list[socket.socket]  # of one route, by purpose

SPARE_SECONDS = 2.0  # that the spare route may take longer than the fabric

_FABRIC, _SPARE = 0, 1
_WITH_SPARE, _WITHOUT_SPARE = b"both", b"sole"
_MAX_STRANGERS = 64
_EXHAUSTED = errno.EMFILE, errno.ENFILE
_IP_BIND_ADDRESS_NO_PORT = 24
_FIREWALL = "if a firewall is in the way, allow TCP to a range and name it in SWITCHSUM_PORTS"
_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    # Heartbeats find the dead. An idle connection should outlast an outage as a busy one does.
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 90),
)


def connect_hosts(
    hosts: Sequence[Host],
    index: int,
    listeners: Sequence[socket.socket],
    key: bytes,
    timeout: float,
) -> tuple[Sockets, Sockets]:
    """Return the mesh's connections and those for data, as blocking sockets.

    Both have the same routes, at both ends. Raises HandshakeError, which names both agents.
    """
    return loop.wait_for(_Connector(hosts, index, listeners, key, timeout).run())


class _Connector:
    def __init__(
        self,
        hosts: Sequence[Host],
        index: int,
        listeners: Sequence[socket.socket],
        key: bytes,
        timeout: float,
    ) -> None:
        self._hosts, self._index, self._listeners = hosts, index, listeners
        self._key, self._timeout, self._loop = key, timeout, loop.get()
        self._callers = range(index + 1, len(hosts))
        self._opened: set[socket.socket] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._strangers: dict[socket.socket, asyncio.Task[None]] = {}  # the oldest first
        self._admitted: dict[tuple[int, int, int], asyncio.Future[socket.socket]] = {}
        self._refusals: dict[int | None, str] = {}

    async def run(self) -> tuple[Sockets, Sockets]:
        others = [host for host in range(len(self._hosts)) if host != self._index]
        for host in self._callers:
            for route in range(self._routes_to(host)):
                for purpose in Purpose:
                    self._admitted[host, route, purpose] = self._loop.create_future()
        try:
            for route, listener in enumerate(self._listeners):
                listener.setblocking(False)
                self._loop.add_reader(listener.fileno(), self._accept, route)
            made = await asyncio.gather(*(self._spawn(self._connect(host)) for host in others))
            streams, links = (
                {
                    host: [pair[use] for pair in pairs]
                    for host, pairs in zip(others, made, strict=True)
                }
                for use in Purpose
            )
            for connection in (each for pairs in made for pair in pairs for each in pair):
                connection.setblocking(True)
                self._opened.remove(connection)
            return streams, links
        finally:
            await self._clean_up()

    async def _clean_up(self) -> None:
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())
        pending: list[asyncio.Future[Any]] = [*self._tasks, *self._admitted.values()]
        for each in pending:
            each.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        for connection in self._opened:
            connection.close()

    async def _connect(self, host: int) -> list[_Pair]:
        calls = host < self._index
        fabric, *spare = (
            asyncio.gather(*(self._spawn(self._get(host, route, use)) for use in Purpose))
            for route in range(self._routes_to(host))
        )
        for each in fabric, *spare:  # a failure that nobody waits for any more is no news
            each.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            routes = [await asyncio.wait_for(fabric, self._timeout)]
            if spare:
                agree = self._decide_on_spare if calls else self._hear_of_spare
                routes += await agree(host, routes[_FABRIC][Purpose.MESH], spare[0])
        except (OSError, HandshakeError) as error:
            raise HandshakeError(self._failure(host, _FABRIC, error, self._timeout)) from None
        return routes

    async def _decide_on_spare(
        self, host: int, fabric: socket.socket, spare: asyncio.Future[_Pair]
    ) -> list[_Pair]:
        try:
            routes = [await asyncio.wait_for(spare, SPARE_SECONDS)]
        except (OSError, HandshakeError) as error:
            log.warning("no spare route: %s", self._failure(host, _SPARE, error, SPARE_SECONDS))
            routes = []
        await self._loop.sock_sendall(fabric, _WITH_SPARE if routes else _WITHOUT_SPARE)
        return routes

    async def _hear_of_spare(
        self, host: int, fabric: socket.socket, spare: asyncio.Future[_Pair]
    ) -> list[_Pair]:
        async with asyncio.timeout(SPARE_SECONDS + self._timeout):
            if (verdict := await read_exactly(fabric, len(_WITH_SPARE))) == _WITH_SPARE:
                return [await spare]
        if verdict != _WITHOUT_SPARE:
            raise HandshakeError("what it sent was damaged on the way")
        log.warning("no spare route: the agent on %s could not make one", self._hosts[host].name)
        return []

    async def _get(self, host: int, route: int, purpose: Purpose) -> socket.socket:
        if host in self._callers:
            return await self._admitted[host, route, purpose]
        connection = self._adopt(socket.socket())
        # The port is then chosen for each destination, so many groups do not use them all up.
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
        connection.bind((self._listeners[route].getsockname()[0], 0))
        try:
            await self._loop.sock_connect(connection, self._hosts[host].ends[route])
        except OSError as error:
            raise HandshakeError(f"{_describe(error)}; {_FIREWALL}") from None
        await Handshake(connection, self._index, self._key).call(host, purpose)
        return connection

    def _accept(self, route: int) -> None:
        if len(self._strangers) >= _MAX_STRANGERS + len(self._admitted):
            self._strangers.pop(next(iter(self._strangers))).cancel()
        try:
            connection = self._adopt(self._listeners[route].accept()[0])
        except OSError as error:
            log.debug("a caller could not be accepted: %s", error)
            if error.errno in _EXHAUSTED:
                self._loop.remove_reader(self._listeners[route].fileno())
                for (_, its_route, _), admitted in self._admitted.items():
                    if its_route == route and not admitted.done():
                        admitted.set_exception(error)
        else:
            self._strangers[connection] = self._spawn(self._admit(connection, route))

    async def _admit(self, connection: socket.socket, route: int) -> None:
        handshake, kept = Handshake(connection, self._index, self._key), False
        try:
            host, purpose = await handshake.answer(self._callers)
            admitted = self._admitted.get((host, route, purpose))
            if admitted is None or admitted.done():
                raise HandshakeError(UNEXPECTED)
            await handshake.prove()
            if kept := not admitted.done():
                admitted.set_result(connection)
        except (OSError, HandshakeError) as error:
            log.warning("refused a peer: %s", error)
            self._refusals.setdefault(handshake.host, _describe(error))
        finally:
            self._strangers.pop(connection, None)
            if not kept:
                self._opened.remove(connection)
                connection.close()

    def _routes_to(self, host: int) -> int:
        return min(len(self._hosts[each].ends) for each in (host, self._index))

    def _adopt(self, connection: socket.socket) -> socket.socket:
        self._opened.add(connection)
        connection.setblocking(False)
        for option in _OPTIONS:
            connection.setsockopt(*option)
        return connection

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _failure(self, host: int, route: int, error: Exception, seconds: float) -> str:
        if isinstance(error, OSError) and error.errno in _EXHAUSTED:
            return OUT_OF_DESCRIPTORS
        cause = _describe(error)
        if isinstance(error, TimeoutError):
            cause = self._refusals.get(host, f"nothing for {seconds:g} s; {_FIREWALL}")
        me, other = self._hosts[self._index], self._hosts[host]
        (here, _), (there, port) = me.ends[route], other.ends[route]
        return (
            f"the agent on {me.name} ({here}) cannot connect to the one on {other.name} "
            f"({there}:{port}): {cause}"
        )


def _describe(error: Exception) -> str:
    number = getattr(error, "errno", None)
    return os.strerror(number) if number and number > 0 else str(error)
