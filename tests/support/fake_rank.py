"""A rank without torch, which can say anything to its agent."""

import contextlib
import mmap
import socket

from hostagent.engine._native import ffi, lib
from hostagent.ipc import address, messages
from hostagent.ipc.queue import Call, Outcome, Queue
from hostagent.ipc.request import DEFAULT_CODEC, Request


class FakeRank:
    def __init__(self, agent, group, protocol=messages.VERSION):
        self.socket, self.queue = address.connect(agent), Queue(DEFAULT_CODEC)
        self.socket.settimeout(60)
        hello = messages.Hello(protocol=protocol, group=group, address="127.0.0.1")
        with contextlib.suppress(ConnectionError):  # a refusal does not wait for it
            self.socket.send(messages.HELLO + hello.model_dump_json().encode())
        self.welcome = self.hear()

    def join(self, rank, ranks, key="key", timeout=60, descriptors=None):
        hosts = [messages.Host.model_validate_json(other.welcome[1:]) for other in ranks]
        order = list(range(len(ranks)))
        join = messages.Join(
            job="j",
            rank=rank,
            hosts=hosts,
            placement=order,
            labels=order,
            key=key,
            timeout=timeout,
            controller=None,
            token=None,
            ca=None,
        )
        descriptors = [self.queue.descriptor] if descriptors is None else descriptors
        socket.send_fds(self.socket, [messages.JOIN + join.model_dump_json().encode()], descriptors)

    def hear(self):
        while True:
            with contextlib.suppress(ConnectionResetError):
                if (message := self.socket.recv(1 << 16))[:1] != messages.NOTE:
                    return message

    def post(self, fields, buffer):
        """Write the first request by hand."""
        memory = mmap.mmap(self.queue.descriptor, ffi.sizeof("struct queue"))
        queue = ffi.from_buffer("struct queue *", memory)
        queue.slots[0].request = {"timeout": 9, **fields}
        queue.slots[0].buffer, queue.posted = buffer, 1
        # The agent's side of the same memory rings the bell.
        requests = ffi.new("struct requests *", {"local": 1, "members": [{"queue": queue}]})
        lib.requests_interrupt(requests)

    @staticmethod
    def barrier(ranks):
        calls = {rank.queue: Call(Request("barrier()", 60)) for rank in ranks}
        for queue, call in calls.items():
            assert queue.submit(call.native) == Outcome.DONE
        for queue, call in calls.items():
            assert any(queue.wait(call.native) == Outcome.DONE for _ in range(600))
            queue.finish(call.native)
