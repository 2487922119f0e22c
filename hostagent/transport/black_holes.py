"""Notices that large packets have begun to vanish on the way to a host, as in a narrow tunnel.

TCP then sends its oldest segment again and again, while heartbeats still come by the same way.
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Mapping, Sequence

from hostagent.transport.connection import PeerConnection

_RETRIES = 5  # of one segment, all while the other host has been heard
_GAP_SECONDS = 1.2  # between two heartbeats, or two looks, that may hide an outage
_RETRANSMITS = 2  # the place of that count in `struct tcp_info`
_IP_MTU_DISCOVER, _IP_PMTUDISC_DONT = 10, 0


class BlackHoles:
    """It belongs to the event loop, and watches the first route to each host."""

    def __init__(
        self,
        peers: Mapping[int, PeerConnection],
        connections: Mapping[int, Sequence[socket.socket]],
    ) -> None:
        self._peers, self._connections = peers, connections
        self._excused: dict[socket.socket, int] = {}  # retries that an outage may explain
        self._stuck: set[int] = set()
        self._looked = 0.0

    def look(self, now: float) -> list[int]:
        """Call it twice a second. Returns the hosts that have just been found behind one.

        Those are reached by the spare route, if there is one, until the first moves again.
        """
        blind, self._looked, found = now - self._looked > _GAP_SECONDS, now, []
        for host, peer in self._peers.items():
            retries = {each: _retries(each) for each in self._connections[host]}
            for connection, count in retries.items():
                if blind or now - peer.heard_on_first_route > _GAP_SECONDS:
                    self._excused[connection] = count
                self._excused[connection] = min(self._excused.get(connection, 0), count)
            if host in self._stuck:
                if not any(retries.values()):
                    self._stuck.remove(host)
                    peer.shun_first_route(False)
            elif any(count - self._excused[each] >= _RETRIES for each, count in retries.items()):
                self._stuck.add(host)
                peer.shun_first_route(True)
                found.append(host)
                for connection in retries:
                    _allow_fragments(connection)
        return found


def _retries(connection: socket.socket) -> int:
    try:
        return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 8)[_RETRANSMITS]
    except OSError:
        return 0


def _allow_fragments(connection: socket.socket) -> None:
    """A connection cannot lower its segments' size, but an IPv4 router may cut them up."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _IP_PMTUDISC_DONT)
