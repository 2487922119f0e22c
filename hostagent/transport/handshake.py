"""Connects a group's agents to each other, admitting only those that hold the group's key."""

from __future__ import annotations

import errno
import hmac
import logging
import os
import selectors
import socket
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from hostagent.ipc.connection import OUT_OF_DESCRIPTORS
from hostagent.ipc.messages import VERSION, Host

log = logging.getLogger(__name__)

_GREETING = struct.Struct("!9sHH16s")  # magic, protocol, host, nonce
_MAGIC = b"switchsum"
_PROOF_BYTES = 32
_MOST_STRANGERS = 64
_SPARE_SECONDS = 2.0
_FIREWALL = "if a firewall is in the way, allow TCP to a range and name it in SWITCHSUM_PORTS"


class HandshakeError(Exception):
    """The text names both agents and the cause."""


@dataclass
class _Attempt:
    """Both ends greet, then each proves the key over both greetings, its own first."""

    greeting: bytes
    dialled: int | None  # the host that this end called
    received: bytearray = field(default_factory=bytearray)


def connect_hosts(
    hosts: Sequence[Host],
    index: int,
    listeners: Sequence[socket.socket],
    key: bytes,
    timeout: float,
) -> dict[int, list[socket.socket]]:
    """Return the routes to each other host. A spare that cannot be had is left out."""
    streams = {h: [s] for h, s in _connect(hosts, index, 0, listeners[0], key, timeout).items()}
    if all(len(host.ends) > 1 for host in hosts):
        try:
            for host, stream in _connect(
                hosts, index, 1, listeners[1], key, _SPARE_SECONDS
            ).items():
                streams[host].append(stream)
        except HandshakeError as error:
            log.warning("no spare route: %s", error)
    return streams


def _connect(
    hosts: Sequence[Host],
    index: int,
    route: int,
    listener: socket.socket,
    key: bytes,
    timeout: float,
) -> dict[int, socket.socket]:
    """Call the hosts before this one, and answer those after it."""
    with selectors.DefaultSelector() as selector:
        handshakes = _Handshakes(hosts, index, route, key, selector)
        try:
            return handshakes.run(listener, timeout)
        except BaseException:
            for connection in handshakes.connected.values():
                connection.close()
            raise
        finally:
            for connection in handshakes.attempts:
                connection.close()


class _Handshakes:
    def __init__(
        self,
        hosts: Sequence[Host],
        index: int,
        route: int,
        key: bytes,
        selector: selectors.BaseSelector,
    ) -> None:
        self._hosts, self._index = hosts, index
        self._route, self._key, self._selector = route, key, selector
        self.attempts: dict[socket.socket, _Attempt] = {}
        self.connected: dict[int, socket.socket] = {}
        self._refusals: dict[int, str] = {}

    def run(self, listener: socket.socket, timeout: float) -> dict[int, socket.socket]:
        deadline = time.monotonic() + timeout
        others = [host for host in range(len(self._hosts)) if host != self._index]
        self._selector.register(listener, selectors.EVENT_READ)
        for host in range(self._index):
            address = self._hosts[host].ends[self._route]
            try:
                source = listener.getsockname()[0], 0
                self._greet(socket.create_connection(address, timeout, source), host)
            except OSError as error:
                cause = f"{error.strerror or 'no answer'}; {_FIREWALL}"
                raise HandshakeError(self._failure(host, cause)) from None
        while missing := [host for host in others if host not in self.connected]:
            if time.monotonic() > deadline:
                cause = self._refusals.get(missing[0], f"nothing for {timeout:g} s; {_FIREWALL}")
                raise HandshakeError(self._failure(missing[0], cause))
            for ready, _ in self._selector.select(deadline - time.monotonic()):
                if ready.fileobj is listener:
                    self._answer(listener)
                elif isinstance(ready.fileobj, socket.socket) and ready.fileobj in self.attempts:
                    self._read(ready.fileobj)
        return self.connected

    def _failure(self, host: int, cause: str) -> str:
        me, other = self._hosts[self._index], self._hosts[host]
        (here, _), (there, port) = me.ends[self._route], other.ends[self._route]
        return (
            f"the agent on {me.name} ({here}) cannot connect to the one on {other.name} "
            f"({there}:{port}): {cause}"
        )

    def _answer(self, listener: socket.socket) -> None:
        callers = [c for c, attempt in self.attempts.items() if attempt.dialled is None]
        if len(callers) >= _MOST_STRANGERS + len(self._hosts):
            self._forget(callers[0]).close()
        try:
            self._greet(listener.accept()[0], None)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise HandshakeError(OUT_OF_DESCRIPTORS) from None
            log.debug("a caller went away: %s", error)

    def _greet(self, connection: socket.socket, dialled: int | None) -> None:
        greeting = _GREETING.pack(_MAGIC, VERSION, self._index, os.urandom(16))
        self.attempts[connection] = _Attempt(greeting, dialled)
        self._selector.register(connection, selectors.EVENT_READ)
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(greeting)

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self.attempts[connection]
        return connection

    def _read(self, connection: socket.socket) -> None:
        attempt = self.attempts[connection]
        try:
            host = self._advance(connection, attempt)
        except (OSError, HandshakeError) as error:
            self._forget(connection).close()
            if attempt.dialled is not None:
                raise HandshakeError(self._failure(attempt.dialled, str(error))) from None
            log.warning("refused a peer: %s", error)
            if len(attempt.received) >= _GREETING.size:
                self._refusals[_GREETING.unpack_from(attempt.received)[2]] = str(error)
            return
        if host is not None:
            self.connected[host] = self._forget(connection)

    def _advance(self, connection: socket.socket, attempt: _Attempt) -> int | None:
        """Take what has come. Return the other end's host once it has proven itself."""
        before = len(attempt.received)
        if not (data := connection.recv(_GREETING.size + _PROOF_BYTES - before)):
            raise HandshakeError("it hung up")
        attempt.received += data
        if len(attempt.received) < _GREETING.size:
            return None
        greeting = bytes(attempt.received[: _GREETING.size])
        magic, version, host, _ = _GREETING.unpack(greeting)
        if magic != _MAGIC:
            raise HandshakeError("it is no switchsum agent")
        if version != VERSION:
            raise HandshakeError(
                f"it speaks protocol {version} and this one {VERSION}; upgrade one"
            )
        callers = range(self._index + 1, len(self._hosts))
        if host in self.connected or host not in (
            callers if attempt.dialled is None else [attempt.dialled]
        ):
            raise HandshakeError("it is not a host that this group waits for")
        if before < _GREETING.size:
            connection.sendall(hmac.digest(self._key, attempt.greeting + greeting, "sha256"))
        if len(attempt.received) < _GREETING.size + _PROOF_BYTES:
            return None
        proof = hmac.digest(self._key, greeting + attempt.greeting, "sha256")
        if not hmac.compare_digest(proof, attempt.received[_GREETING.size :]):
            raise HandshakeError("it has another key; give all ranks the same SWITCHSUM_TOKEN")
        return int(host)
