"""Tries this host's way to one switch or server, as a job would take it."""

import asyncio
import contextlib
import errno
import socket
import time
from collections.abc import Iterator, Sequence

import psutil

from controlplane.api import controller_pb2 as pb
from controlplane.api import nic, obstacles
from controlplane.api.address import is_loopback
from controlplane.api.client import Client
from controlplane.api.obstacles import Obstacle, Target
from hostagent.ipc import probe, udp
from hostagent.ipc.bindings import Bindings
from hostagent.ipc.probe import PACKETS, Probe
from switchsum import addressing, settings
from switchsum.doctor import host
from switchsum.doctor.finding import ADDRESS_CURE, Finding

_IDLE_PORTS = 9, 10  # for a probe that sends nothing
_CHECKS = {pb.FORBIDDEN: "firewall", pb.UNANSWERED: "firewall", pb.TOO_LARGE: "MTU"}  # or "route"


def check(client: Client, job: str, own: str, via: str) -> Iterator[Finding]:
    """It stops at the first failure. Raises ControllerError."""
    of_serve = client.endpoint.of_serve
    if not of_serve and (known := _known_address(client, job, own, via)) != own:
        detail = f"the topology knows this host as {known}, and its usual address is {own}"
        cure = f"give jobs a MASTER_ADDR on that network, or set SWITCHSUM_ADDRESS={known}"
        yield Finding("address", "warning", detail, cure)
        own = known
    bound = udp.any_address() if of_serve else own
    with host.udp_socket(bound) as sender, host.udp_socket(bound) as receiver:
        if not of_serve:
            own = sender.getsockname()[0]  # it may have been a name
        request = probe.request(job, via, own, sender, receiver)
        with contextlib.closing(client.probe(request)) as replies:
            if (reply := next(replies)).fault:
                yield _without_lease(reply, of_serve)
                return
            yield Finding("pipeline", "ok", f"{reply.switch} runs it, with {reply.words} words")
            source = nic.source_for(reply.address) if of_serve else own
            interface = nic.addresses().get(source or "")
            yield from _check_packets(sender, receiver, interface, reply, replies)


def _known_address(client: Client, job: str, own: str, via: str) -> str:
    """`own`, unless that is only a guess and the topology has another of this host's addresses."""
    named = addressing.best_of(host.survey(None)).merit == addressing.Merit.NAMED
    if named or settings.master_address():
        return own
    for address in dict.fromkeys([own, *nic.addresses(socket.AF_INET)]):
        if address == own or not is_loopback(address):
            request = pb.ProbeRequest(job=job, address=address, udp_ports=_IDLE_PORTS, switch=via)
            with contextlib.closing(client.probe(request)) as replies:
                if next(replies).fault != pb.ProbeReply.NO_WAY:
                    return address
    return own


def _without_lease(reply: pb.ProbeReply, of_serve: bool) -> Finding:
    if reply.fault == pb.ProbeReply.NO_WAY:
        return Finding("route", "failed", reply.reason, f"correct the topology, or {ADDRESS_CURE}")
    if reply.fault == pb.ProbeReply.NO_SWITCH:
        cure = "start `switchsum serve`" if of_serve else "add such a switch to the topology"
        return Finding("pipeline", "failed", reply.reason, cure)
    cure = "start it, or correct its `p4runtime`, `tls` and `pipeline` in the topology"
    if of_serve:
        cure = (
            f"allow TCP to its port {reply.udp_port} from the first machine; behind NAT, forward "
            "that port and start it with --advertise"
        )
    return Finding("pipeline", "failed", f"{reply.switch}: {reply.reason}", cure)


def _check_packets(
    sender: socket.socket,
    receiver: socket.socket,
    interface: str | None,
    reply: pb.ProbeReply,
    replies: Iterator[pb.ProbeReply],
) -> Iterator[Finding]:
    target = probe.target_of(reply)
    needed = target.packet_bytes
    if interface and (mtu := _mtu(interface)) and mtu < needed:
        cure = f"ip link set {interface} mtu 1500"
        yield Finding("MTU", "failed", f"{interface} has {mtu}, not {needed}", cure)
        return
    try:
        if obstacle := asyncio.run(_bind((sender, receiver), target, reply.tickets)):
            yield _failure(obstacle, target)
            return
        trial, began = Probe(sender, receiver, reply, replies), time.monotonic()
        if not (returned := trial.round_trips()):
            yield _failure(trial.locate(), target)
            return
        took = time.monotonic() - began
    except OSError as error:
        yield _failure(udp.obstacle_of(error), target)
        return
    yield Finding("route", "ok", f"{returned} of {PACKETS} packets back in {took * 1e3:.1f} ms")
    yield Finding("MTU", "ok", f"packets of {needed} bytes pass both ways")
    yield Finding("firewall", "ok", f"UDP to and from {target} passes")
    if returned < PACKETS:
        cure = "look for errors on the links; jobs still run, but slower"
        yield Finding("loss", "warning", f"{PACKETS - returned} of {PACKETS} are lost", cure)
    if not _batches_pass(trial):
        device = interface or "INTERFACE"
        cure = f"ethtool -K {device} tx-udp-segmentation off, or check the firewall"
        yield Finding("offloads", "failed", "single packets pass, and batches do not", cure)
    elif interface:
        yield host.offloads(interface)


def _mtu(interface: str) -> int | None:
    card = psutil.net_if_stats().get(interface)
    return card.mtu if card else None


async def _bind(
    ends: Sequence[socket.socket], target: Target, tickets: Sequence[pb.Ticket]
) -> Obstacle:
    for end, ticket in zip(ends, tickets, strict=False):  # a switch has no tickets
        with contextlib.closing(Bindings(end)) as bindings:
            if obstacle := await bindings.bind(target, ticket):
                return obstacle
    return pb.NO_OBSTACLE


def _batches_pass(trial: Probe) -> bool:
    try:
        return trial.round_trips(batched=True) > 0
    except OSError as error:
        # If the kernel cannot batch, an agent sends single packets.
        return error.errno in (errno.EIO, errno.EINVAL)


def _failure(obstacle: Obstacle, target: Target) -> Finding:
    if obstacle == pb.NO_OBSTACLE:
        cure = "look for a full queue on the way; jobs take the peer path meanwhile"
        return Finding("route", "failed", f"packets to {target} and back take seconds", cure)
    detail, cure = obstacles.explain(obstacle, "this host", target)
    return Finding(_CHECKS.get(obstacle, "route"), "failed", detail, cure)
