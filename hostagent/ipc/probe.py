"""Sends packets to a switch and back, and reads from its drop counters where they were lost.

The controller's `Probe` has the switch relay them from one socket of this host to another.
"""

from __future__ import annotations

import os
import select
import socket
import struct
import time
from collections import Counter
from collections.abc import Iterator

from controlplane.api import controller_pb2 as pb
from controlplane.api.obstacles import Obstacle, Target
from hostagent.ipc import udp
from p4src.drops import DropReason
from p4src.protocol import RESULT, VERSION

PACKETS = 16  # in one try

_UDP_SEGMENT = 103
_TRIES, _TRY_SECONDS = 4, 0.4


def request(
    job: str, switch: str, address: str, sender: socket.socket, receiver: socket.socket
) -> pb.ProbeRequest:
    ports = [end.getsockname()[1] for end in (sender, receiver)]
    return pb.ProbeRequest(job=job, address=address, udp_ports=ports, switch=switch)


def target_of(reply: pb.ProbeReply) -> Target:
    return Target(reply.switch, reply.address, reply.udp_port, reply.words)


class Probe:
    """Its methods raise OSError or ControllerError."""

    def __init__(
        self,
        sender: socket.socket,
        receiver: socket.socket,
        reply: pb.ProbeReply,
        replies: Iterator[pb.ProbeReply],
    ) -> None:
        """`reply` has the lease, and `replies` are those that follow it."""
        self._sender, self._receiver = sender, receiver
        self._lease, self._replies = reply.lease, replies
        self._end = udp.destination(sender, reply.address, reply.udp_port)
        self._size = target_of(reply).payload_bytes
        self._sent: set[bytes] = set()
        self._poll = select.poll()
        self._poll.register(receiver, select.POLLIN)
        # A stateful firewall lets answers in only to a socket that has sent, as an agent's has.
        receiver.sendto(b"open", self._end)

    def round_trips(self, batched: bool = False) -> int:
        """How many packets come back unchanged, in the first try in which any does."""
        self._sent = set()
        for _ in range(_TRIES):
            packets = [self._packet() for _ in range(PACKETS)]
            self._sent.update(packets)
            if batched:
                segments = [(socket.IPPROTO_UDP, _UDP_SEGMENT, struct.pack("H", self._size))]
                self._sender.sendmsg(packets, segments, 0, self._end)
            for packet in () if batched else packets:
                self._sender.sendto(packet, self._end)
            if returned := self._collect(_TRY_SECONDS):
                return returned
        return 0

    def locate(self) -> Obstacle:
        """After `round_trips` has found nothing.

        It sends what the switch drops, each kind under a reason that jobs do not cause.
        """
        before = self._drops()
        for _ in range(PACKETS):
            self._sender.sendto(b"short", self._end)
            self._sender.sendto(self._packet(slot=0xFFFF), self._end)
        rose = self._drops() - before
        if self._collect(0):
            return pb.NO_OBSTACLE  # the way is only slow
        for reason, obstacle in (
            (DropReason.SLOT_OUT_OF_RANGE, pb.UNANSWERED),
            (DropReason.FOREIGN_SENDER, pb.TRANSLATED),
            (DropReason.WRONG_LENGTH, pb.TOO_LARGE),
        ):
            if rose[reason.name] >= PACKETS / 2:
                return obstacle
        return pb.UNREACHED

    def _packet(self, slot: int = 0) -> bytes:
        header = struct.pack("!BBHIIHH", VERSION, RESULT, slot, self._lease, 1, 0, 0)
        return header + os.urandom(self._size - len(header))

    def _collect(self, seconds: float) -> int:
        returned: set[bytes] = set()
        while len(returned) < PACKETS and self._poll.poll(1e3 * seconds):
            data = self._receiver.recv(1 << 16)
            packets = {data[at : at + self._size] for at in range(0, len(data), self._size)}
            returned |= packets & self._sent
        return min(len(returned), PACKETS)

    def _drops(self) -> Counter[str]:
        """Counters that were read after this call began."""
        began = time.monotonic()
        while True:
            asked, reply = time.monotonic(), next(self._replies)
            if time.monotonic() - asked > 0.01 and asked - began > 0.2:  # it was not waiting here
                return Counter(reply.drops)
