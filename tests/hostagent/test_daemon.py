"""The agent as a process: what it refuses, whom it admits, and what it costs when idle."""

import contextlib
import os
import secrets
import socket
import subprocess
import time
from pathlib import Path

import pytest

from hostagent.ipc import address, messages, shared
from hostagent.ipc.buffer import Buffer
from hostagent.ipc.messages import Submit
from p4src.protocol import VERSION
from tests.support.labs import SWITCHSUM, eventually, switchsum


@pytest.fixture(scope="module")
def agents():
    with contextlib.ExitStack() as stack:
        started = {}
        for host in "a", "b":
            name = secrets.token_hex(8)
            command = [*SWITCHSUM, "agent", "--socket", name, "--name", host]
            started[name] = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(started[name].terminate)
        assert all(process.stdout.readline() == b"ready\n" for process in started.values())
        yield started


class FakeRank:
    def __init__(self, agent, group, protocol=VERSION):
        self.socket = address.connect(agent)
        self.socket.settimeout(60)
        hello = messages.Hello(protocol=protocol, group=group, address="127.0.0.1")
        self.socket.send(messages.HELLO + hello.model_dump_json().encode())
        self.welcome = self.hear()

    def join(self, rank, ranks, key="key", timeout=60):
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
        self.socket.send(messages.JOIN + join.model_dump_json().encode())

    def hear(self):
        while True:
            with contextlib.suppress(ConnectionResetError):
                message = self.socket.recv(1 << 16)
                if message[:1] not in (messages.PULSE, messages.NOTE):
                    return message


def pair(agents):
    group = secrets.token_hex(4)
    return [FakeRank(agent, group) for agent in agents]


def test_a_peer_with_another_key_is_refused(agents):
    ranks = pair(agents)
    for number, rank in enumerate(ranks):
        rank.join(number, ranks, key=f"key{number}", timeout=2)
    first, second = (rank.hear() for rank in ranks)
    assert first[:1] == second[:1] == messages.ERROR
    assert b"another key" in first + second


def test_strangers_do_not_keep_a_group_from_forming(agents):
    ranks = pair(agents)
    port = messages.Host.model_validate_json(ranks[0].welcome[1:]).ends[0][1]
    with contextlib.ExitStack() as stack:
        for noise in b"", b"GET / HTTP/1.1\r\n" * 9, b"switchsum\0\1\0\1" + bytes(48):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(noise)
        for number, rank in enumerate(ranks):
            rank.join(number, ranks)
        assert [rank.hear()[:1] for rank in ranks] == [messages.READY] * 2


def test_another_protocol_version_is_refused(agents):
    answer = FakeRank(next(iter(agents)), "g", protocol=VERSION + 1).welcome
    assert f"speaks protocol {VERSION + 1} and its agent {VERSION}".encode() in answer


def test_an_agent_of_another_protocol_version_is_refused(agents):
    ranks = pair(agents)
    port = messages.Host.model_validate_json(ranks[0].welcome[1:]).ends[0][1]
    with socket.create_connection(("127.0.0.1", port)) as later:
        later.sendall(b"switchsum" + bytes([0, VERSION + 1, 0, 1]) + bytes(16))
        ranks[0].join(0, ranks, timeout=2)
        assert f"speaks protocol {VERSION + 1} and this one {VERSION}".encode() in ranks[0].hear()


@pytest.mark.parametrize(
    ("message", "memory", "cause"),
    [
        (Submit(b"x", 9, blocks=9, buffer=1).pack(), lambda: Buffer.allocate(4), "does not fit"),
        (Submit(b"x", 9, blocks=9, buffer=1).pack(), None, "does not fit"),
        (Submit(b"x", 9, blocks=9, buffer=1).pack(), lambda: shared.create(1 << 20), "not sealed"),
        (Submit(b"x", 9, blocks=1 << 30).pack(), None, "limit of 64 GiB"),
        (Submit(b"x", 9, payload=bytes(9000)).pack(), None, "cannot have 9000 bytes"),
        (Submit(b"x", 9, dtype=b"O8").pack(), None, "unknown"),
        (messages.SUBMIT + b"short", None, "malformed"),
        (b"Zzz", None, "out of turn"),
    ],
    ids=range(8),
)
def test_a_bad_request_ends_its_group_only(agents, message, memory, cause):
    ranks = pair(agents)
    for number, rank in enumerate(ranks):
        rank.join(number, ranks)
    assert [rank.hear()[:1] for rank in ranks] == [messages.READY] * 2
    descriptors = [memory()] if memory else []
    socket.send_fds(ranks[1].socket, [message], descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    for rank in ranks:
        assert "refused rank 1 (b)" in (text := rank.hear().decode())
        assert cause in text


def test_an_idle_agent_does_not_wake(agents):
    def wakes():
        tasks = Path(f"/proc/{next(iter(agents.values())).pid}/task").glob("*/status")
        return [line for task in tasks for line in task.read_text().splitlines() if "ctxt" in line]

    def still():
        with contextlib.suppress(OSError):
            before = wakes()
            time.sleep(1)
            return wakes() == before

    eventually(still)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "already runs"),
        (["--address", "192.0.2.1"], "no IPv4 address of this host"),
        (["--controller", "127.0.0.1:1"], "cannot reach the controller"),
    ],
)
def test_a_mistake_gets_one_line(agents, flags, cause):
    done = switchsum("agent", "--socket", next(iter(agents)), *flags)
    assert done.returncode == 1
    assert cause in done.stderr
    assert done.stderr.count("\n") == 1
