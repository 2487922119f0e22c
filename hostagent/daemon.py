"""The agent: accepts this host's ranks, and runs a thread for each process group."""

from __future__ import annotations

import contextlib
import errno
import gc
import json
import logging
import secrets
import select
import signal
import socket
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pydantic

from hostagent.control.reports import Reports
from hostagent.cpu.limits import Cpus
from hostagent.group.layout import GroupError
from hostagent.group.lobby import Lobby
from hostagent.ipc import address, messages
from hostagent.ipc.connection import RankConnection, RankGone
from hostagent.ipc.model import Copy
from hostagent.ipc.signals import Attach, Signal, Word
from hostagent.service import Group
from p4src.protocol import VERSION

log = logging.getLogger(__name__)

MOST_GROUPS = 256
_IDLE_SECONDS = 2.0


class AgentError(Exception):
    """The agent cannot start. The text is one line for the user."""


@dataclass(frozen=True)
class Options:
    name: str | None = None
    """What messages call this host. By default its host name."""
    address: str | None = None
    """The IPv4 address for gradients. By default each group's ranks choose it."""
    socket: str | None = None
    """The name of the socket that ranks connect to, where one host runs several agents."""
    controller: str | None = None
    """For jobs that name no controller themselves."""
    transient: bool = False
    """Exit once no rank is connected."""
    limit_cpu: bool = False
    """Hold jobs that share this host to the controller's shares of its CPUs."""
    cgroups: Mapping[str, Path] = field(default_factory=dict)
    """By job, an existing cgroup to limit, such as its container's."""
    metrics: bool = False
    """Whether to add its counters to Prometheus's default registry."""


class _Agent:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._id = secrets.token_hex(8)
        self._lock = threading.Lock()
        self._lobbies: dict[str, Lobby] = {}
        try:
            cpus = Cpus(options.cgroups) if options.limit_cpu else None
        except ValueError as error:
            raise AgentError(str(error)) from None
        self.reports = Reports(self._name(), cpus)
        self.threads: list[threading.Thread] = []

    def accept(self, connection: socket.socket) -> None:
        thread = threading.Thread(target=self._serve, args=(connection,), daemon=True)
        thread.start()
        self.threads = [*filter(threading.Thread.is_alive, self.threads), thread]

    def groups(self) -> list[Group]:
        return [group for lobby in list(self._lobbies.values()) if (group := lobby.group)]

    def stop(self) -> None:
        self.reports.close()
        for group in self.groups():
            group.stop(f"the agent on {self._name()} was stopped")
        for thread in self.threads:
            thread.join(1.0 / len(self.threads))

    def _name(self) -> str:
        return self._options.name or socket.gethostname()

    def _serve(self, connection: socket.socket) -> None:
        link, lobby, name = RankConnection(connection), None, ""
        failure: str | None = None
        try:
            if not address.peer_is_trusted(connection):
                raise GroupError("this agent serves only the user who runs it")
            opening, copy = link.receive_opening()
            if opening[:1] == messages.LOSSES:
                return self._take_losses(link, opening)
            if opening[:1] == messages.GOSSIP and copy is not None:
                return self._gossip(link, Attach.model_validate_json(opening[1:]), copy)
            hello = self._read_hello(link.receive(messages.HELLO, opening))
            name, lobby = hello.group, self._enter(hello)
            host = messages.Host(agent=self._id, name=self._name(), ends=lobby.ends)
            link.send(messages.WELCOME + host.model_dump_json().encode())
            join = messages.Join.model_validate_json(link.receive(messages.JOIN))
            if not lobby.join(link, join):
                return  # the thread of the last rank to join runs the group
            lobby.serve(join, self._options.controller, self.reports)
        except RankGone:
            failure = f"a rank on {self._name()} exited while the group was forming"
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            failure = f"the agent refused {'.'.join(map(str, first['loc']))}: {first['msg']}"
        except (GroupError, ValueError, OSError) as error:
            failure = str(error)
        if failure is not None:
            link.send(messages.ERROR + failure.encode(), optional=True)
        if lobby is not None and (failure is None or lobby.group is None):
            with self._lock:
                self._lobbies.pop(name, None)
            lobby.close(failure)
            gc.collect()  # the group's threads and handlers refer to each other, and to its memory
        link.close()

    def _take_losses(self, link: RankConnection, message: bytes) -> None:
        with contextlib.suppress(RankGone):
            while True:
                self.reports.add(*messages.Losses.unpack(message))
                message = link.receive_any()
        link.close()

    def _gossip(self, link: RankConnection, attach: Attach, copy: Copy) -> None:
        try:
            if (lobby := self._lobbies.get(attach.group)) is None or lobby.group is None:
                raise ValueError("the process group has ended")
            lobby.group.sessions.serve(link, attach, copy)
        except ValueError as error:
            link.send(Signal(Word.ENDED, text=str(error)).pack(), optional=True)
        link.close()

    @staticmethod
    def _read_hello(body: bytes) -> messages.Hello:
        hello = json.loads(body)
        if (theirs := hello.get("protocol") if isinstance(hello, dict) else None) != VERSION:
            raise GroupError(
                f"the rank speaks protocol {theirs} and its agent {VERSION}; "
                "restart the agent from the same switchsum"
            )
        return messages.Hello.model_validate(hello)

    def _enter(self, hello: messages.Hello) -> Lobby:
        with self._lock:
            if hello.group not in self._lobbies:
                if len(self._lobbies) >= MOST_GROUPS:
                    raise GroupError(f"the agent already serves its limit of {MOST_GROUPS} groups")
                self._lobbies[hello.group] = Lobby(
                    hello.group, self._options.address or hello.address, hello.spare
                )
            return self._lobbies[hello.group]


def _listen(options: Options) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        if options.address is not None:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as trial:
                try:
                    trial.bind((options.address, 0))
                except OSError:
                    raise AgentError(
                        f"--address {options.address} is no IPv4 address of this host"
                    ) from None
        listener.bind(address.socket_address(options.socket))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise AgentError("an agent already runs on this host; --socket names another") from None
        raise AgentError(f"the agent cannot listen: {error}") from None
    listener.listen(128)
    return listener


def serve(options: Options) -> None:
    """Run until SIGTERM or SIGINT. Raises AgentError."""
    agent = _Agent(options)
    if options.metrics:
        from prometheus_client import REGISTRY

        from hostagent.metrics import GroupCollector

        REGISTRY.register(GroupCollector(agent.groups))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _listen(options) as listener, contextlib.closing(agent.reports):
        print("ready", flush=True)
        try:
            while True:
                if select.select([listener], [], [], _IDLE_SECONDS if options.transient else None)[
                    0
                ]:
                    agent.accept(listener.accept()[0])
                elif not any(map(threading.Thread.is_alive, agent.threads)):
                    return
        except KeyboardInterrupt:
            agent.stop()
