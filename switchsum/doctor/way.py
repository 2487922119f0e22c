"""Sends packets to a switch and back, and reads from its drop counters where they were lost."""

import contextlib
import errno
import os
import select
import socket
import struct
import time
from collections import Counter
from collections.abc import Iterator

import psutil

from controlplane.api import controller_pb2 as pb
from controlplane.api import nic
from controlplane.api.client import Client
from p4src.protocol import HEADER_BYTES, RESULT, VERSION
from switchsum.doctor import host
from switchsum.doctor.finding import ADDRESS_CURE, Finding

_IP_MTU_DISCOVER, _NEVER_FRAGMENT, _UDP_SEGMENT = 10, 2, 103
_OUTER_BYTES = 28  # IPv4 and UDP
_PACKETS, _TRIES, _TRY_SECONDS = 16, 4, 0.4


def check(client: Client, job: str, own: str, via: str) -> Iterator[Finding]:
    """It stops at the first failure. Raises ControllerError."""
    with host.udp_socket(own) as sender, host.udp_socket(own) as receiver:
        sender.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _NEVER_FRAGMENT)
        ports = [end.getsockname()[1] for end in (sender, receiver)]
        own = sender.getsockname()[0]  # it may have been a name
        request = pb.ProbeRequest(job=job, address=own, udp_ports=ports, switch=via)
        with contextlib.closing(client.probe(request)) as replies:
            reply = next(replies)
            if reply.state not in ("", "up") or reply.reason.endswith(" is down"):
                cure = "start it, or correct its `p4runtime`, `tls` and `pipeline` in the topology"
                yield Finding("pipeline", "failed", f"{reply.switch}: {reply.reason}", cure)
            elif reply.reason:
                cure = f"correct the topology, or {ADDRESS_CURE}"
                yield Finding("route", "failed", reply.reason, cure)
            else:
                yield Finding("pipeline", "ok", f"{reply.switch} runs it, with {reply.words} words")
                yield from _Way(sender, receiver, nic.addresses().get(own), reply, replies).check()


class _Way:
    def __init__(
        self,
        sender: socket.socket,
        receiver: socket.socket,
        interface: str | None,
        reply: pb.ProbeReply,
        replies: Iterator[pb.ProbeReply],
    ) -> None:
        self._sender, self._receiver, self._interface = sender, receiver, interface
        self._device = interface or "INTERFACE"
        self._lease, self._replies = reply, replies
        self._end, self._size = (reply.address, reply.udp_port), HEADER_BYTES + 4 * reply.words
        self._where = f"{reply.switch} ({reply.address}:{reply.udp_port})"

    def check(self) -> Iterator[Finding]:
        needed = self._size + _OUTER_BYTES
        if self._interface and (mtu := psutil.net_if_stats()[self._interface].mtu) < needed:
            cure = f"ip link set {self._interface} mtu 1500"
            yield Finding("MTU", "failed", f"{self._interface} has {mtu}, not {needed}", cure)
            return
        try:
            # A stateful firewall lets answers in only to a socket that has sent, as an agent's has.
            self._receiver.sendto(b"open", self._end)
            began = time.monotonic()
            returned = self._round_trips(batched=False)
            took = time.monotonic() - began
            failure = None if returned else self._locate(needed)
        except OSError as error:
            failure = self._refused(error)
        if failure is not None:
            yield failure
            return
        yield Finding(
            "route", "ok", f"{returned} of {_PACKETS} packets back in {took * 1e3:.1f} ms"
        )
        yield Finding("MTU", "ok", f"packets of {needed} bytes pass both ways")
        yield Finding("firewall", "ok", f"UDP to and from {self._where} passes")
        if returned < _PACKETS:
            cure = "look for errors on the links; jobs still run, but slower"
            yield Finding("loss", "warning", f"{_PACKETS - returned} of {_PACKETS} are lost", cure)
        try:
            passed = self._round_trips(batched=True) > 0
        except OSError as error:
            # If the kernel cannot batch, an agent sends single packets.
            passed = error.errno in (errno.EIO, errno.EINVAL)
        if not passed:
            cure = f"ethtool -K {self._device} tx-udp-segmentation off, or check the firewall"
            yield Finding("offloads", "failed", "single packets pass, and batches do not", cure)
        elif self._interface:
            yield host.offloads(self._interface)

    def _packet(self, slot: int = 0) -> bytes:
        header = struct.pack("!BBHIIHH", VERSION, RESULT, slot, self._lease.lease, 1, 0, 0)
        return header + os.urandom(self._size - HEADER_BYTES)

    def _round_trips(self, batched: bool) -> int:
        """How many packets come back unchanged, in the first try in which any does."""
        for _ in range(_TRIES):
            packets = [self._packet() for _ in range(_PACKETS)]
            if batched:
                segments = [(socket.IPPROTO_UDP, _UDP_SEGMENT, struct.pack("H", self._size))]
                self._sender.sendmsg(packets, segments, 0, self._end)
            for packet in () if batched else packets:
                self._sender.sendto(packet, self._end)
            missing = set(packets)
            while missing and select.select([self._receiver], [], [], _TRY_SECONDS)[0]:
                data = self._receiver.recv(1 << 16)
                missing -= {data[at : at + self._size] for at in range(0, len(data), self._size)}
            if len(missing) < _PACKETS:
                return _PACKETS - len(missing)
        return 0

    def _refused(self, error: OSError) -> Finding:
        detail = f"sending to {self._where} fails: {error.strerror}"
        if error.errno == errno.EPERM:
            return Finding("firewall", "failed", detail, f"allow UDP out to port {self._end[1]}")
        if error.errno == errno.EMSGSIZE:
            return Finding(
                "MTU", "failed", detail, "raise the MTU of the route and its links to 1500"
            )
        return Finding("route", "failed", detail, f"ip route add {self._end[0]} dev {self._device}")

    def _locate(self, needed: int) -> Finding:
        """Send what the switch drops, each kind under a reason that jobs do not cause."""
        before = self._drops()
        for _ in range(_PACKETS):
            self._sender.sendto(b"short", self._end)
            self._sender.sendto(self._packet(slot=0xFFFF), self._end)
        rose = self._drops() - before
        if rose["SLOT_OUT_OF_RANGE"]:
            detail = f"{self._where} gets the packets, and its answers do not arrive"
            cure = f"allow UDP in from port {self._end[1]}, and check the topology's `mac`"
            return Finding("firewall", "failed", detail, cure)
        if rose["FOREIGN_SENDER"]:
            detail = f"{self._where} gets the packets on another port or from another address"
            return Finding("route", "failed", detail, "correct the topology's ports, or remove NAT")
        if rose["WRONG_LENGTH"]:
            detail = f"{self._where} gets short packets, and not those of {needed} bytes"
            return Finding(
                "MTU", "failed", detail, "raise the MTU of every link on the way to 1500"
            )
        cure = f"check `ip route get {self._end[0]}`, the cable, and firewalls on the way"
        return Finding("route", "failed", f"nothing reaches {self._where}", cure)

    def _drops(self) -> Counter[str]:
        """Counters that were read after this call began."""
        began = time.monotonic()
        while True:
            asked, reply = time.monotonic(), next(self._replies)
            if time.monotonic() - asked > 0.01 and asked - began > 0.2:  # it was not waiting here
                return Counter(reply.drops)
