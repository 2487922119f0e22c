"""Runs a datapath for the life of a process."""

import logging
import signal
import socket
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from softswitch.datapath import Datapath

log = logging.getLogger(__name__)


def forward(datapath: Datapath, ports: Mapping[int, str], announcement: str) -> None:
    """Forwards packets until SIGINT or SIGTERM. Call it from the main thread."""
    with ExitStack() as stack:
        # A signal may land on any thread, so it reaches this one through a socket.
        asleep, bell = map(stack.enter_context, socket.socketpair())
        bell.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(bell.fileno()))
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))

        running = stack.enter_context(ThreadPoolExecutor(1, "datapath")).submit(datapath.run)
        stack.callback(datapath.stop)
        running.add_done_callback(lambda _: bell.send(b"\0"))
        print(f"ready: {announcement}", flush=True)
        while asleep.recv(1)[0] not in (0, signal.SIGINT, signal.SIGTERM):
            pass
    running.result()
    for port, name in ports.items():
        counts = datapath.port_counts(port)
        log.info("%s: %d frames received, %d sent, %d dropped, %d unreadable", name, *counts)
