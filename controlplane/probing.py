"""One call of `Probe`: holds the lease, and reports the switch's drop counters meanwhile."""

import asyncio
from collections.abc import AsyncGenerator

import grpc

from controlplane.api import controller_pb2 as pb
from controlplane.controller import Controller
from controlplane.groups import Refusal
from controlplane.scheduling.model import Member
from controlplane.scheduling.trees import NoTree

_PROBE_SECONDS, _PROBE_REPLIES = 0.2, 150


async def probe(
    controller: Controller, caller: str | None, name: str, ends: tuple[Member, Member]
) -> AsyncGenerator[pb.ProbeReply, None]:
    reply = pb.ProbeReply()
    try:
        name = name or controller.probes.nearest(ends[0].address, controller.drivers.keys())
        if name not in controller.drivers:
            cause = f"it drives no switch {name[:64]!r}; see `switchsum ctl switches`"
            raise Refusal(grpc.StatusCode.NOT_FOUND, cause)
        switch, driver = controller.fabric.switches[name], controller.drivers[name]
        reply = pb.ProbeReply(switch=name, state=driver.health.value, reason=driver.reason)
        if reply.reason:
            yield reply
            return
        with controller.probes.hold(caller, name, ends, controller.healthy()) as lease:
            await driver.settled.wait()
            if lease.id not in driver.installed:
                yield pb.ProbeReply(
                    switch=name,
                    state="down",
                    reason=driver.reason or "it refused a probe's entries",
                )
                return
            reply.lease, reply.words = lease.id, switch.words
            reply.address, reply.udp_port = switch.address, switch.udp_port
            for _ in range(_PROBE_REPLIES):
                reply.drops.update(await driver.drops())
                yield reply
                await asyncio.sleep(_PROBE_SECONDS)
    except NoTree as cause:
        reply.reason = str(cause)
        yield reply
