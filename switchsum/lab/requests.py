"""What clients can ask of a keeper. A connection carries one request, and owns what it starts."""

import asyncio
import ctypes
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

from switchsum.lab import channel
from switchsum.lab.channel import Message
from switchsum.lab.children import Child
from switchsum.lab.errors import LabError
from switchsum.lab.nodes import Nodes, first_of

_PIDFD_OPEN = 434  # on every architecture; conda's Python has no os.pidfd_open
_RENDEZVOUS_PORTS = range(20_000, 30_000)
"""Below the ports that the kernel hands out by itself."""


async def readable(connection: socket.socket) -> None:
    """Wait until a socket has something to read, or has been closed by the other side."""
    loop, event, descriptor = asyncio.get_running_loop(), asyncio.Event(), connection.dup()
    # A descriptor of its own lets a cancelled wait clean up after the connection is closed.
    loop.add_reader(descriptor, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(descriptor)
        descriptor.close()


class Server:
    """Serves a lab's socket until `stop` is set."""

    def __init__(self, nodes: Nodes, stop: asyncio.Event) -> None:
        self._nodes = nodes
        self._stop = stop
        self._jobs = 0
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self, listener: socket.socket) -> None:
        """Accept connections until cancelled."""
        while True:
            await readable(listener)
            task = asyncio.create_task(self._converse(listener.accept()[0]))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _converse(self, connection: socket.socket) -> None:
        with connection, suppress(ConnectionError):
            await readable(connection)
            request, files = channel.receive(connection)
            try:
                if request:
                    await self._handle(connection, request, files)
            except (LabError, OSError) as error:
                channel.send(connection, {"error": str(error)})

    async def _handle(self, connection: socket.socket, request: Message, files: list[int]) -> None:
        nodes, node = self._nodes, request.get("node", "")
        reply: Message = {}
        match request["do"]:
            case "spawn":
                return await self._spawn(connection, request, files)
            case "forward":
                return await self._forward(connection, socket.socket(fileno=files[0]))
            case "pid":
                return _send_process(connection, nodes.daemon(node).popen.pid)
            case "down":
                _send_process(connection, os.getpid())
                await readable(connection)
                await nodes.stop_recording()
                return self._stop.set()
            case "describe":
                reply = {"running": nodes.running(), "anchors": dict(nodes.anchors)}
            case "daemons":
                reply = {"daemons": nodes.daemons()}
            case "rendezvous":
                self._jobs += 1
                reply = {"port": _RENDEZVOUS_PORTS[self._jobs % len(_RENDEZVOUS_PORTS)]}
            case "counters":
                reply = {"counters": nodes.counters(node)}
            case "signal":
                nodes.daemon(node).signal(request["number"])
            case "kill":
                await nodes.kill(node)
            case "start":
                await nodes.start(node)
            case unknown:
                raise LabError(f"the lab does not know {unknown!r}; take it down and up again")
        channel.send(connection, reply)

    async def _spawn(self, connection: socket.socket, request: Message, stdio: list[int]) -> None:
        """Run a command until it ends or its client goes, and pass the client's signals on."""
        try:
            child = self._nodes.spawn(
                request["node"], request["command"], request["env"], Path(request["cwd"]), stdio
            )
        finally:
            for file in stdio:
                os.close(file)
        try:
            _send_process(connection, child.popen.pid)
            await first_of(child.ended.wait(), _pass_signals(connection, child))
        finally:
            if not (child.ended.is_set() and request["keep_orphans"]):
                child.signal(signal.SIGKILL)
        await child.ended.wait()
        channel.send(connection, {"status": child.popen.returncode})
        # Closing with a late signal unread would reset the connection and lose the status.
        while True:
            await readable(connection)
            if channel.receive(connection)[0] is None:
                return

    async def _forward(self, connection: socket.socket, listener: socket.socket) -> None:
        """Connect whoever comes to the client's listening socket to the controller."""
        address, _, port = str(self._nodes.layout.controller).rpartition(":")

        async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(OSError, asyncio.CancelledError):
                far_reader, far_writer = await asyncio.open_connection(address, port)
                await first_of(_copy(reader, far_writer), _copy(far_reader, writer))
            writer.close()

        server = await asyncio.start_server(relay, sock=listener)
        try:
            channel.send(connection, {})
            await readable(connection)
        finally:
            server.close()


def _send_process(connection: socket.socket, pid: int) -> None:
    if (pidfd := ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_OPEN, pid, 0)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        channel.send(connection, {}, [pidfd])
    finally:
        os.close(pidfd)


async def _pass_signals(connection: socket.socket, child: Child) -> None:
    while True:
        await readable(connection)
        if (message := channel.receive(connection)[0]) is None:
            return
        child.signal(message["number"])


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
    finally:
        writer.close()
