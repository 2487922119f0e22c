"""Brings together the ranks of one process group that share this host."""

from __future__ import annotations

import contextlib
import socket
import threading

from controlplane.api.client import Endpoint
from hostagent.control.reports import Reports
from hostagent.engine.engine import open_socket
from hostagent.group.layout import GroupError, Layout
from hostagent.ipc import messages
from hostagent.ipc.connection import RankConnection
from hostagent.ipc.messages import Join
from hostagent.service import Group


def _listen(address: str) -> socket.socket:
    return socket.create_server((address, 0), backlog=messages.MOST_RANKS)


class Lobby:
    """Owns the group's sockets on this host, from the first rank's greeting to the group's end."""

    def __init__(self, name: str, address: str, spare: str | None) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._links: dict[int, RankConnection] = {}
        self._failure: str | None = None
        self.group: Group | None = None
        with contextlib.ExitStack() as sockets:
            try:
                self._udp = sockets.enter_context(open_socket(address))
                self._listeners = [sockets.enter_context(_listen(address))]
            except OSError as error:
                raise GroupError(
                    f"the agent cannot listen on {address}: {error.strerror}; "
                    "set SWITCHSUM_ADDRESS to an IPv4 address of this host"
                ) from None
            if spare not in (None, address):
                with contextlib.suppress(OSError):
                    self._listeners.append(sockets.enter_context(_listen(str(spare))))
            self._sockets = sockets.pop_all()
        self.ends = tuple(listener.getsockname() for listener in self._listeners)

    def join(self, link: RankConnection, join: Join) -> bool:
        """Take the link over. Return whether the group's last rank on this host has come."""
        local, link.precision = Layout(join).local, join.precision
        with self._lock:
            if self._failure is not None:
                raise GroupError(self._failure)
            if join.rank in self._links:
                raise GroupError(f"two processes claim to be rank {join.rank}")
            self._links[join.rank] = link
            return sorted(self._links) == local

    def serve(self, join: Join, default_controller: str | None, reports: Reports) -> None:
        """Run the group until it ends."""
        address = join.controller or default_controller
        controller = Endpoint(address, join.token, join.ca) if address else None
        self.group = Group(self._name, join, self._links, self._listeners, self._udp, controller)
        ranks = [link.pid() for link in self._links.values()]
        with reports.following(join.job, self._name, ranks, controller):
            self.group.serve()

    def close(self, failure: str | None = None) -> None:
        with self._lock:
            self._failure = self._failure or failure or "the group has ended"
            links, self._links = self._links, {}
        for link in links.values():
            if failure is not None:
                link.send(messages.ERROR + failure.encode(), optional=True)
            link.close()
        self._sockets.close()
        self.group = None
