"""Messages between a keeper and its clients: one JSON object a packet, with open files attached."""

import json
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from switchsum.lab.errors import LabError

Message = dict[str, Any]

_MAX_BYTES = 1 << 20
_MAX_FILES = 3


def send(connection: socket.socket, message: Message, files: Sequence[int] = ()) -> None:
    """Send a message. Raises `OSError` when the other side has gone."""
    socket.send_fds(connection, [json.dumps(message).encode()], files)


def receive(connection: socket.socket) -> tuple[Message | None, list[int]]:
    """The next message and its files, or None when the other side has gone."""
    try:
        data, files, _, _ = socket.recv_fds(connection, _MAX_BYTES, _MAX_FILES)
    except ConnectionError:
        return None, []
    for file in files:
        os.set_inheritable(file, False)
    return (json.loads(data) if data else None), files


def answer(connection: socket.socket) -> Message:
    """Wait for a keeper's answer, and raise its error as a `LabError`.

    A process comes as a pidfd, since the lab's process ids mean nothing outside it. The answer's
    "pid" is that process's id as the caller sees it.
    """
    message, files = receive(connection)
    if message is None:
        raise LabError("the lab has ended")
    if "error" in message:
        raise LabError(message["error"])
    for pidfd in files:
        lines = Path(f"/proc/self/fdinfo/{pidfd}").read_text().splitlines()
        message["pid"] = next(int(line.split()[1]) for line in lines if line.startswith("Pid:"))
        os.close(pidfd)
    return message
