"""A host's side of `p4src.binding`: it makes servers know a UDP socket, wherever NAT shows it."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import socket
from dataclasses import dataclass, field

from controlplane.api import controller_pb2 as pb
from controlplane.api.obstacles import Obstacle, Target
from hostagent.ipc import udp
from p4src.binding import MESSAGE_BYTES, Kind, Message

_PATIENCE_SECONDS = 2.0
_FIRST_GAP, _LONGEST_GAP = 0.05, 0.25  # between two hellos
_READS = 64  # at one go


@dataclass(eq=False)
class _Server:
    ticket: pb.Ticket
    size: int = 0
    """Of the packets that are being tried."""
    obstacle: Obstacle = pb.SILENT
    """What the replies so far leave to be feared."""
    passed: asyncio.Event = field(default_factory=asyncio.Event)


class Bindings:
    """It belongs to the running event loop.

    A server challenges a sender that it does not know. So the first packets that NAT sends from a
    new address bring a challenge, and the answer moves the binding there.
    """

    def __init__(self, own: socket.socket) -> None:
        """Raises OSError."""
        self._loop = asyncio.get_running_loop()
        self._servers: dict[tuple[str, int], _Server] = {}
        self._always = udp.can_steer()  # else it would take the engine's results
        self._socket = udp.side_socket(own) if self._always else own.dup()
        self._trying = 0
        if self._always:
            self._loop.add_reader(self._socket, self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._socket.close()

    async def bind(self, target: Target, ticket: pb.Ticket, full_size: bool = True) -> Obstacle:
        """Make or renew a binding, and with `full_size` try such packets both ways."""
        size = target.payload_bytes if full_size else MESSAGE_BYTES
        try:
            end = udp.destination(self._socket, target.address, target.udp_port)
        except OSError as error:
            return udp.obstacle_of(error)
        server = self._servers[end] = _Server(ticket, size)
        self._trying += 1
        if not self._always:
            self._loop.add_reader(self._socket, self._read)
        try:
            gap, waited = _FIRST_GAP, 0.0
            while waited < _PATIENCE_SECONDS and not server.passed.is_set():
                with contextlib.suppress(BlockingIOError):
                    self._socket.sendto(Message(Kind.HELLO).pack(), socket.MSG_DONTWAIT, end)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(gap):
                        await server.passed.wait()
                gap, waited = min(2 * gap, _LONGEST_GAP), waited + gap
        except OSError as error:
            return udp.obstacle_of(error)
        finally:
            server.size = MESSAGE_BYTES
            self._trying -= 1
            if not (self._always or self._trying) and self._socket.fileno() >= 0:
                self._loop.remove_reader(self._socket)
        return pb.NO_OBSTACLE if server.passed.is_set() else server.obstacle

    def _read(self) -> None:
        for _ in range(_READS):
            try:
                datagram, (address, port, *_) = self._socket.recvfrom(2048, socket.MSG_DONTWAIT)
            except OSError:
                return
            end = str(ipaddress.ip_address(address)), port
            if (server := self._servers.get(end)) and (message := Message.parse(datagram)):
                self._take(server, end, message, len(datagram))

    def _take(self, server: _Server, end: tuple[str, int], message: Message, size: int) -> None:
        ticket = server.ticket
        if message.kind is Kind.CHALLENGE:
            if server.obstacle == pb.SILENT:
                server.obstacle = pb.UNBOUND
            answer = message._replace(kind=Kind.ANSWER, inner=ticket.inner).signed(ticket.key)
            for each in sorted({MESSAGE_BYTES, server.size}):
                with contextlib.suppress(OSError):  # as good as lost, also to this host's MTU
                    self._socket.sendto(answer.pack(each), socket.MSG_DONTWAIT, end)
        elif message.kind is Kind.ACCEPT and message.proves(ticket.key):
            server.obstacle = pb.TOO_LARGE
            if size >= server.size:
                server.passed.set()
