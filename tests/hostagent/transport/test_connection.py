"""Messages stay whole, single and in order while their route changes."""

import queue
import random
import select
import socket
import threading
import time
from contextlib import ExitStack

from hostagent.transport import connection
from hostagent.transport.connection import PeerConnection, Tag
from tests.support.labs import eventually


class Cable:
    """Joins two sockets, and can stand still."""

    def __init__(self, stack):
        (a, self._a), (b, self._b) = socket.socketpair(), socket.socketpair()
        self.ends, self.moving, self.carried = (a, b), threading.Event(), 0
        self.moving.set()
        for end in self._a, self._b:
            stack.enter_context(end)
        threading.Thread(target=self._carry, daemon=True).start()

    def _carry(self):
        try:
            while self.moving.wait():
                for ready in select.select([self._a, self._b], [], [], 0.01)[0]:
                    if not (data := ready.recv(9000)):
                        return
                    self.carried += len(data)
                    (self._b if ready is self._a else self._a).sendall(data)
        except (OSError, ValueError):
            pass


def test_routes_fail_and_come_back(monkeypatch):
    monkeypatch.setattr(connection, "DETOUR_SECONDS", 0.1)
    draw, received, failures = random.Random(1), queue.SimpleQueue(), []
    with ExitStack() as stack:
        fabric, spare = Cable(stack), Cable(stack)
        sender, receiver = (
            PeerConnection(ends) for ends in zip(fabric.ends, spare.ends, strict=True)
        )
        sender.start(lambda tag, body: None, lambda: None, failures.append)
        receiver.start(
            lambda tag, body: tag.kind and received.put((tag, body)), lambda: None, failures.append
        )
        over = threading.Event()

        def beat():
            while not over.wait(0.02):
                for end in sender, receiver:
                    end.pulse(Tag(0, 0), memoryview(b"beat"))

        (beating := threading.Thread(target=beat)).start()
        for step in (sender.close, 0), (receiver.close, 0), (beating.join,), (over.set,):
            stack.callback(*step)

        def transfer():
            bodies = [draw.randbytes(draw.choice([0, 9, 300_000])) for _ in range(12)]
            for number, body in enumerate(bodies):
                sender.send(Tag(1, number), memoryview(body))
            for number, body in enumerate(bodies):
                tag, got = received.get(timeout=30)
                assert (tag, got.tobytes()) == (Tag(1, number), body)

        def stays_on_fabric():
            before = spare.carried
            transfer()
            return spare.carried - before < 100_000

        for _ in range(3):
            fabric.moving.clear()
            time.sleep(0.05)
            transfer()
            fabric.moving.set()
            eventually(stays_on_fabric)
        assert received.empty()
        assert not failures
