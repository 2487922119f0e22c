"""Tries TCP between hosts, each of which runs a doctor at the same time.

Every doctor calls every other on a port that all know. The answer names a second port, which was
picked as an agent picks its own, and the caller tries that too. It also has the host's survey. If
a job would pick other addresses from those than the user has named, the doctors meet there again.
"""

import asyncio
import contextlib
import enum
import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import pydantic

from controlplane.api import nic
from controlplane.api.address import is_loopback
from hostagent.ipc.messages import ONE_NETWORK, SMALLER_PACKETS
from hostagent.ipc.ports import Ports, PortsError, listen
from switchsum import addressing, settings
from switchsum.doctor import host as this_host
from switchsum.doctor.finding import Finding

MEETING_PORT = 48866
_GREETING = b"switchsum doctor "
_PADDING = bytes(9216)  # fills a packet of any link
_TRY_SECONDS, _PAUSE_SECONDS = 3.0, 0.2
_BACKLOG = 1024


class _Call(pydantic.BaseModel):
    meeting: int
    address: str


class _Answer(pydantic.BaseModel):
    port: int = pydantic.Field(gt=0, lt=1 << 16)
    survey: addressing.Survey


class _Stage(enum.Enum):
    """How far a call has come."""

    CONNECTING = enum.auto()
    PADDING = enum.auto()  # short messages have passed both ways


class _Attempt(NamedTuple):
    port: int
    stage: _Stage = _Stage.CONNECTING
    reason: str = "no answer"


def check(hosts: Sequence[str], ports: Ports | None, patience: float) -> list[Finding]:
    """One of `hosts` is this one. Raises ValueError if they are named wrongly."""
    names = _resolve(hosts)
    own = _own(names)
    survey = this_host.survey(settings.master_address() or hosts[0])
    first = _Meeting(1, own, names, ports, survey)
    if faults := first.hold(patience):
        return faults
    # In one order for all, though their lists and what those resolve to may differ.
    known = sorted({own: survey, **first.surveys}.items(), key=lambda each: each[1].machine)
    surveys = [each for _, each in known]
    chosen = {named: addressing.choose(surveys, n) for n, (named, _) in enumerate(known)}
    if len({each.machine for each in surveys}) == 1 or all(a == chosen[a].main for a in chosen):
        return [first.success()]
    if clash := addressing.clash({names[named]: each for named, each in chosen.items()}):
        return [first.success(), Finding("TCP", "failed", f"in a job, {clash[0]}", clash[1])]
    for_jobs = {each.main: f"{names[named]} at {each.main}" for named, each in chosen.items()}
    second = _Meeting(2, chosen[own].main, for_jobs, ports, survey)
    return [first.success(), *(second.hold(patience) or [second.success()])]


def _resolve(hosts: Sequence[str]) -> dict[str, str]:
    """Each one's name by its address, all in one family."""
    found = {name: nic.resolve(name) for name in hosts}
    for name, addresses in found.items():
        if not addresses:
            raise ValueError(f"--hosts: {name} does not resolve; give its address")
    outward = {name: [a for a in found[name] if not is_loopback(a)] for name in hosts}
    if not any(outward.values()):
        return {addresses[0]: name for name, addresses in found.items()}
    elsewhere = [address for addresses in outward.values() for address in addresses]
    for name in (name for name in hosts if not outward[name]):
        if _is_address(name):
            raise ValueError(
                f"--hosts: no other host can reach {name}; give the hosts' addresses or names"
            )
        # As Debian resolves a machine's own name.
        outward[name] = list(filter(None, map(nic.source_for, elsewhere)))
        if not outward[name]:
            raise ValueError(f"--hosts: {name} has no route to the others; connect it")
    for family in socket.AF_INET, socket.AF_INET6:
        within = {n: [a for a in outward[n] if nic.family_of(a) == family] for n in hosts}
        if all(within.values()):
            return {addresses[0]: name for name, addresses in within.items()}
    raise ValueError(f"--hosts: some have only IPv4 and others only IPv6; {ONE_NETWORK}")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True


def _is_local(address: str) -> bool:
    try:
        with socket.socket(nic.family_of(address)) as trial:
            trial.bind((address, 0))
    except OSError:
        return False
    return True


def _own(names: dict[str, str]) -> str:
    """The address of this host, among all hosts'."""
    if len(names) < 2:
        raise ValueError("--hosts: these names have one address; name two hosts or more")
    if not (local := list(filter(_is_local, names))):
        raise ValueError(
            "--hosts: none of them is this host; give each the same, whole list, or if this is "
            f"behind NAT, {ONE_NETWORK}"
        )
    return chosen if len(local) > 1 and (chosen := addressing.alone()) in local else local[0]


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return "no answer" if isinstance(error, TimeoutError) else "what answers is no doctor"


def _line(message: pydantic.BaseModel) -> bytes:
    return _GREETING + message.model_dump_json().encode() + b"\n"


class _Meeting:
    def __init__(
        self,
        number: int,
        own: str,
        names: dict[str, str],
        ports: Ports | None,
        survey: addressing.Survey,
    ) -> None:
        self._number, self._own, self._names = number, own, names
        self._ports, self._survey = ports, survey
        self._others = [address for address in names if address != own]
        usual = ports is None or ports.low <= MEETING_PORT <= ports.high
        self._first = self._second = MEETING_PORT if usual or ports is None else ports.low
        self._unreached = dict.fromkeys(self._others, _Attempt(self._first))  # the last to each
        self._running: set[str] = set()  # hosts whose doctor has shown itself
        self._arrived = {address: asyncio.Event() for address in self._others}
        self.surveys: dict[str, addressing.Survey] = {}  # of the other hosts

    def hold(self, patience: float) -> list[Finding]:
        """Until all calls have passed both ways, or the time is up. Returns the faults."""
        with contextlib.ExitStack() as stack:
            try:
                end, family = (self._own, self._first), nic.family_of(self._own)
                first = socket.create_server(end, family=family, backlog=_BACKLOG)
                listeners = [stack.enter_context(first)]
                with contextlib.suppress(PortsError):  # the range has no second port
                    listeners.append(stack.enter_context(listen(self._own, self._ports, _BACKLOG)))
            except OSError as error:
                detail = f"cannot listen on {nic.with_port(*end)}: {_reason(error)}"
                cure = "end the doctor that runs here, or give all of them another SWITCHSUM_PORTS"
                return [Finding("TCP", "failed", detail, cure)]
            self._second = listeners[-1].getsockname()[1]
            asyncio.run(self._exchange(listeners, patience))
        return [fault for host in self._others if (fault := self._fault(host))]

    def success(self) -> Finding:
        others = ", ".join(self._names[host] for host in self._others)
        return Finding("TCP", "ok", f"to and from {others} passes")

    async def _exchange(self, listeners: list[socket.socket], patience: float) -> None:
        servers = [await asyncio.start_server(self._answer, sock=s) for s in listeners]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await asyncio.gather(*map(self._reach, self._others))
                for arrived in self._arrived.values():
                    await arrived.wait()
        for server in servers:
            server.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A stranger may outstay the meeting.
        ends = OSError, ValueError, EOFError, asyncio.CancelledError
        with contextlib.closing(writer), contextlib.suppress(*ends):
            call = _Call.model_validate_json((await reader.readline()).removeprefix(_GREETING))
            if call.meeting == self._number and call.address in self._arrived:
                self._running.add(call.address)
                writer.write(_line(_Answer(port=self._second, survey=self._survey)))
                writer.write(await reader.readexactly(len(_PADDING)))
                await writer.drain()
                if writer.get_extra_info("sockname")[1] == self._second:
                    self._arrived[call.address].set()

    async def _reach(self, host: str) -> None:
        answer = await self._call(host, self._first)
        if answer.port != self._first:
            await self._call(host, answer.port)
        self.surveys[host] = answer.survey
        del self._unreached[host]

    async def _call(self, host: str, port: int) -> _Answer:
        """Try until a doctor answers."""
        self._unreached[host], source = _Attempt(port), (self._own, 0)
        while True:
            stage = _Stage.CONNECTING
            try:
                async with asyncio.timeout(_TRY_SECONDS):
                    reader, writer = await asyncio.open_connection(host, port, local_addr=source)
                    with contextlib.closing(writer):
                        writer.write(_line(_Call(meeting=self._number, address=self._own)))
                        line = await reader.readline()
                        answer = _Answer.model_validate_json(line.removeprefix(_GREETING))
                        self._running.add(host)
                        self._unreached[host] = _Attempt(port, stage := _Stage.PADDING)
                        writer.write(_PADDING)
                        await reader.readexactly(len(_PADDING))
                return answer
            except (OSError, ValueError, EOFError) as error:
                # The other doctor leaves when its time is up, which says nothing new.
                if stage == _Stage.PADDING or self._unreached[host].stage != _Stage.PADDING:
                    self._unreached[host] = _Attempt(port, stage, _reason(error))
            await asyncio.sleep(_PAUSE_SECONDS)

    def _fault(self, host: str) -> Finding | None:
        there, here = self._names[host], self._names[self._own]
        if (attempt := self._unreached.get(host)) is not None:
            if attempt.stage == _Stage.PADDING:
                detail = f"short packets pass between {here} and {there}, and full ones vanish"
                return Finding("TCP", "failed", detail, SMALLER_PACKETS)
            end = nic.with_port(there if self._number == 1 else host, attempt.port)
            detail, cure = f"cannot connect to {end}: {attempt.reason}", self._allow(here, there)
            if self._number > 1:
                cure = (
                    f"a job would use this address; name another in GLOO_SOCKET_IFNAME, or {cure}"
                )
            elif host not in self._running:
                cure = f"run the same command on {there} at the same time; if it did, {cure}"
                cure += f"; if they are behind NAT, {ONE_NETWORK}"
            return Finding("TCP", "failed", detail, cure)
        if not self._arrived[host].is_set():
            detail = f"{there} can be reached, but its own connections do not arrive here"
            return Finding("TCP", "failed", detail, self._allow(there, here))
        return None

    def _allow(self, source: str, target: str) -> str:
        allow = f"allow TCP from {source} to {target}"
        if self._ports is not None:
            return f"{allow} on ports {self._ports} in their firewalls"
        return f"{allow} in their firewalls: on any port, or on a range that SWITCHSUM_PORTS names"
