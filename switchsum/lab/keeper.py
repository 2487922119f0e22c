"""The process that a lab lives and dies with: `python -m switchsum.lab.keeper FOLDER`.

Its standard input is a socket to whoever started it, the lifeline:

    keeper: {}   the folder is mine        starter: {}   the layout is in it
    keeper: {}   every daemon serves       starter: {}   (optional) go on without me

Either answer can be {"error": ...} instead. When the lifeline closes before that last message, for
whatever reason, the keeper ends the lab.
"""

import asyncio
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

from switchsum.lab import channel, folders
from switchsum.lab.children import kill_descendants
from switchsum.lab.errors import LabError
from switchsum.lab.layout import Layout
from switchsum.lab.nodes import Nodes, first_of
from switchsum.lab.requests import Server, readable


async def _keep(folder: Path, lifeline: socket.socket, stop: asyncio.Event) -> None:
    channel.send(lifeline, {})
    await readable(lifeline)
    if channel.receive(lifeline)[0] is None:
        return
    layout = Layout.load(folder)
    shells = {}
    if not layout.loopback:
        from switchsum.lab import network

        shells = network.build(layout, folder)
    nodes = Nodes(layout, {name: shell.pid for name, shell in shells.items()}, folder)

    async def serve() -> None:
        await nodes.start_all()
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            with folders.socket_address(folder) as address:
                listener.bind(address)
            listener.listen()
            channel.send(lifeline, {})
            await Server(nodes, stop).serve(listener)

    async def starter_gone() -> None:
        await readable(lifeline)
        if channel.receive(lifeline)[0] is not None:
            await stop.wait()

    await first_of(serve(), starter_gone())
    await nodes.stop_recording()


async def _live(folder: Path, lifeline: socket.socket) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    folders.claim(folder)
    try:
        (folder / "logs").mkdir()
        with (folder / "logs" / "keeper.log").open("ab") as log:
            os.dup2(log.fileno(), sys.stderr.fileno())
        await first_of(_keep(folder, lifeline, stop), stop.wait())
    finally:
        kill_descendants()
        folders.release(folder)


async def _main(folder: Path, lifeline: socket.socket) -> None:
    try:
        await _live(folder, lifeline)
    except Exception as error:
        reason = str(error) if isinstance(error, LabError) else f"the lab failed: {error!r}"
        with suppress(OSError):
            channel.send(lifeline, {"error": reason})
    # Unwinding the other tasks would signal processes that are gone, whose ids may be reused.
    os._exit(0)


def main() -> None:
    """Keep the lab whose folder the command line names."""
    # Each node takes two descriptors, and each process on it some more.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    asyncio.run(_main(Path(sys.argv[1]), socket.socket(fileno=sys.stdin.fileno())))


if __name__ == "__main__":
    main()
