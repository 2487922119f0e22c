"""A nameless network namespace, which goes away with the last thing that uses it."""

import contextlib
import ctypes
import os
import select
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
CLONE_NEWNET = 0x40000000


class Namespace:
    """One thread lives inside. Sockets and processes that it makes belong to the namespace.

    Raises PermissionError where namespaces are not to be had.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self.call(_unshare)
        self.ip("link set lo up")

    def close(self) -> None:
        self._thread.shutdown()

    def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return self._thread.submit(function, *args, **kwargs).result()

    def ip(self, *commands: str) -> None:
        script = "\n".join(commands)
        self.call(subprocess.run, ["ip", "-batch", "-"], input=script, text=True, check=True)

    def cable(self, one: str, other: str) -> None:
        """A veth pair without addresses, so that the kernel sends nothing of its own on it."""
        self.ip(
            f"link add {one} type veth peer name {other}",
            *(f"link set {end} addrgenmode none" for end in (one, other)),
            *(f"link set {end} up" for end in (one, other)),
        )

    def connect(self, port: int) -> socket.socket:
        return self.call(socket.create_connection, ("127.0.0.1", port))

    @contextlib.contextmanager
    def expose(self, port: int) -> Iterator[str]:
        """An address on the machine's loopback that leads to `port` on the namespace's."""

        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    pair = listener.accept()[0], self.connect(port)
                    threading.Thread(target=_relay, args=pair, daemon=True).start()

        with socket.create_server(("127.0.0.1", 0)) as listener:
            thread = threading.Thread(target=accept, daemon=True)
            thread.start()
            try:
                yield f"127.0.0.1:{listener.getsockname()[1]}"
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                thread.join()


def _unshare() -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _relay(one: socket.socket, other: socket.socket) -> None:
    with one, other, contextlib.suppress(OSError):
        for end in (one, other):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            for source in select.select([one, other], [], [])[0]:
                if not (data := source.recv(1 << 16)):
                    return
                (other if source is one else one).sendall(data)
