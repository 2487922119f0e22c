"""Meshes on the loopback interface, joined by TCP proxies that can stall and do damage."""

import contextlib
import socket
import threading

from hostagent.transport import frames, loop
from hostagent.transport.mesh import Mesh

HEADER = frames.HEADER_BYTES


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pair = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for end in pair:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pair


def on_loop(work):
    async def run():
        work()

    loop.wait_for(run())


class Cable:
    """Joins `ends`. `damage(side, header, frame)` may change each frame that a side sends."""

    def __init__(self, stack, damage=lambda side, header, frame: None):
        (a, near_a), (b, near_b) = tcp_pair(), tcp_pair()
        self.ends, self.damage, self.moving, self.carried = (a, b), damage, threading.Event(), 0
        self.moving.set()
        self._inner = near_a, near_b
        self._threads = [threading.Thread(target=self._carry, args=[side]) for side in (0, 1)]
        for thread in self._threads:
            thread.start()
        stack.callback(self._close)

    def cut(self):
        for end in self._inner:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _close(self):
        self.moving.set()
        self.cut()
        for thread in self._threads:
            thread.join()
        for end in self._inner:
            end.close()

    def _carry(self, side):
        with contextlib.suppress(OSError), self._inner[side].makefile("rb") as source:
            while len(frame := bytearray(source.read(HEADER))) == HEADER:
                header = frames.Header(*frames._FIELDS.unpack_from(frame)[1:])
                frame += source.read(header.length)
                self.moving.wait()
                self.carried += len(frame)
                self.damage(side, header, frame)
                self._inner[1 - side].sendall(frame)
        self.cut()


def meshes(stack, *cables):
    """Of hosts 0 and 1. Each lists in `events` what it has reported."""
    made = []
    for side in 0, 1:
        mesh = Mesh({1 - side: [cable.ends[side] for cable in cables]}, lambda: None)
        mesh.events = events = []
        reports = [
            lambda *_, name=name, events=events: events.append(name)
            for name in ("lost", "garbled", "rerouted", "failed")
        ]
        on_loop(lambda mesh=mesh, reports=reports: mesh.start(*reports))
        stack.callback(mesh.close, 0)
        made.append(mesh)
    return made
