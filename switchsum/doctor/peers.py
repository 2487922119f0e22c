"""Tries TCP between hosts, each of which runs a doctor at the same time.

Every doctor calls every other on a port that all know. The answer names a second port, which was
picked as an agent picks its own, and the caller tries that too.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Sequence

from hostagent.ipc.ports import Ports, PortsError, listen
from switchsum import addressing
from switchsum.doctor.finding import Finding

MEETING_PORT = 48866
_GREETING = b"switchsum doctor "
_TRY_SECONDS, _PAUSE_SECONDS = 3.0, 0.2
_BACKLOG = 1024


def check(hosts: Sequence[str], ports: Ports | None, patience: float) -> list[Finding]:
    """One of `hosts` is this one. Raises ValueError if they are named wrongly."""
    names = {_resolve(name): name for name in hosts}
    own = _own(names)
    port = MEETING_PORT if ports is None or ports.low <= MEETING_PORT <= ports.high else ports.low
    with contextlib.ExitStack() as stack:
        try:
            listeners = [stack.enter_context(socket.create_server((own, port), backlog=_BACKLOG))]
            with contextlib.suppress(PortsError):  # the range has no second port
                listeners.append(stack.enter_context(listen(own, ports, _BACKLOG)))
        except OSError as error:
            detail = f"cannot listen on {own}:{port}: {_reason(error)}"
            cure = "end the doctor that runs here, or give all of them another SWITCHSUM_PORTS"
            return [Finding("TCP", "failed", detail, cure)]
        meeting = _Meeting(own, names, listeners, ports)
        asyncio.run(meeting.hold(patience))
    return meeting.findings()


def _resolve(name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):
        raise ValueError(f"--hosts: {name} has no IPv4 address; give its address") from None


def _is_local(address: str) -> bool:
    with socket.socket() as trial:
        try:
            trial.bind((address, 0))
        except OSError:
            return False
    return True


def _own(names: dict[str, str]) -> str:
    """The address of this host, among all hosts'."""
    if len(names) < 2:
        raise ValueError("--hosts: these names have one address; name two hosts or more")
    if 0 < len(loopback := [a for a in names if a.startswith("127.")]) < len(names):
        raise ValueError(
            f"--hosts: {names[loopback[0]]} is {loopback[0]} here, which no other host can reach; "
            "give the hosts' addresses"
        )
    if not (local := list(filter(_is_local, names))):
        raise ValueError("--hosts: none of them is this host; give each the same, whole list")
    return chosen if (chosen := addressing.alone()) in local else local[0]


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return "no answer" if isinstance(error, TimeoutError) else "what answers is no doctor"


class _Meeting:
    def __init__(
        self, own: str, names: dict[str, str], listeners: list[socket.socket], ports: Ports | None
    ) -> None:
        self._own, self._names, self._listeners, self._ports = own, names, listeners, ports
        self._others = [address for address in names if address != own]
        self._first, self._second = (listeners[end].getsockname()[1] for end in (0, -1))
        # The hosts that this one has yet to reach, with the port at which it is stuck, and why.
        self._unreached = dict.fromkeys(self._others, (self._first, "no answer"))
        self._running: set[str] = set()  # hosts whose doctor has shown itself
        self._arrived = {address: asyncio.Event() for address in self._others}

    async def hold(self, patience: float) -> None:
        """Until all calls have passed both ways, or the time is up."""
        servers = [await asyncio.start_server(self._answer, sock=s) for s in self._listeners]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await asyncio.gather(*map(self._reach, self._others))
                for arrived in self._arrived.values():
                    await arrived.wait()
        for server in servers:
            server.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends = OSError, ValueError, asyncio.CancelledError  # a stranger may outstay the meeting
        with contextlib.closing(writer), contextlib.suppress(*ends):
            line = await reader.readline()
            if (caller := line.removeprefix(_GREETING).decode().strip()) in self._arrived:
                writer.write(b"%s%d\n" % (_GREETING, self._second))
                await writer.drain()
                self._running.add(caller)
                if writer.get_extra_info("sockname")[1] == self._second:
                    self._arrived[caller].set()

    async def _reach(self, host: str) -> None:
        second = await self._call(host, self._first)
        self._running.add(host)
        if second != self._first:
            await self._call(host, second)
        del self._unreached[host]

    async def _call(self, host: str, port: int) -> int:
        """Try until a doctor answers. Return the port that it names."""
        self._unreached[host] = port, "no answer"
        while True:
            try:
                async with asyncio.timeout(_TRY_SECONDS):
                    source = self._own, 0
                    reader, writer = await asyncio.open_connection(host, port, local_addr=source)
                    with contextlib.closing(writer):
                        writer.write(_GREETING + self._own.encode() + b"\n")
                        line = await reader.readline()
                if not line.startswith(_GREETING) or not 0 < int(line[len(_GREETING) :]) < 1 << 16:
                    raise ValueError(line)
                return int(line[len(_GREETING) :])
            except (OSError, ValueError) as error:
                self._unreached[host] = port, _reason(error)
            await asyncio.sleep(_PAUSE_SECONDS)

    def findings(self) -> list[Finding]:
        if faults := [fault for host in self._others if (fault := self._fault(host))]:
            return faults
        others = ", ".join(self._names[host] for host in self._others)
        return [Finding("TCP", "ok", f"to and from {others} passes")]

    def _fault(self, host: str) -> Finding | None:
        there, here = self._names[host], self._names[self._own]
        if host in self._unreached:
            port, reason = self._unreached[host]
            detail, cure = f"cannot connect to {there}:{port}: {reason}", self._allow(here, there)
            if host not in self._running:
                cure = f"run the same command on {there} at the same time; if it did, {cure}"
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
