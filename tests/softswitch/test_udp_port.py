"""The switch behind a UDP socket."""

import socket
import struct
import threading

import pytest

from softswitch.datapath import Impairment
from softswitch.layout import Call, Match
from softswitch.sockets import UDP_GRO, open_udp
from tests.support.bmv2_json import reflector

UDP_SEGMENT = 103
SO_NO_CHECK = 11
SIZE = 200


@pytest.fixture
def client():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as link:
        link.bind(("127.0.0.1", 0))
        link.settimeout(30)
        link.setsockopt(socket.SOL_UDP, UDP_GRO, 1)
        yield link


@pytest.fixture
def link(bare, client):
    reflector().load(bare)
    link = open_udp("127.0.0.1:0")
    client.connect(link.getsockname())
    return link


def numbered(numbers):
    return b"".join(n.to_bytes(4) + bytes(SIZE - 4) for n in numbers)


def send(client, numbers):
    client.sendmsg([numbered(numbers)], [(socket.SOL_UDP, UDP_SEGMENT, struct.pack("H", SIZE))])


def test_a_batch_returns_in_one_read(bare, link, client, start):
    bare.add_port(0, link)
    start()
    send(client, range(50))
    assert client.recv(65536) == numbered(range(1, 51))


@pytest.mark.parametrize("delay", [0, 0.001])
def test_packets_go_singly_when_the_kernel_refuses_batches(bare, link, client, start, delay):
    link.setsockopt(socket.SOL_SOCKET, SO_NO_CHECK, 1)  # makes every UDP_SEGMENT send fail
    bare.add_port(0, link, leaving=Impairment(delay=delay))
    send(client, range(50))
    send(client, range(50, 100))
    start()
    assert [client.recv(65536) for _ in range(100)] == [numbered([n]) for n in range(1, 101)]
    send(client, range(2))
    assert [client.recv(65536) for _ in range(2)] == [numbered([1]), numbered([2])]


def test_delay_keeps_order_and_batches(bare, link, client, start):
    late = Impairment(delay=0.005)
    bare.add_port(0, link, entering=late, leaving=late)
    start()
    for first in range(0, 200, 20):
        send(client, range(first, first + 20))
    reads = []
    while sum(map(len, reads)) < 200 * SIZE:
        reads.append(client.recv(65536))
    assert b"".join(reads) == numbered(range(1, 201))
    assert len(reads) <= 10


def test_a_delayed_packet_is_held_back(bare):
    bare.add_port(0, entering=Impairment(delay=1000))
    bare.add_port(1)
    bare.load_cable()
    assert bare.inject(0, b"held") == []
    assert [output.frame for output in bare.inject(1, b"prompt")] == [b"prompt"]


def test_tables_change_while_packets_flow(bare, link, client, start):
    bare.add_port(0, link)
    program = reflector()
    program.table("extra", {"udp.src": "exact"}, [program.action("nothing")])
    program.load(bare)
    start()
    done = threading.Event()
    match = Match(0xFFFF, *[link.getsockname()[1]] * 2)

    def churn():
        while not done.is_set():
            for call in (Call(0, ()), None, Call(0, ())):
                bare.set_entry("extra", [match], 0, call)
                bare.set_default("extra", call)
            bare.load(bare.program)

    writer = threading.Thread(target=churn)
    writer.start()
    try:
        for _ in range(300):
            send(client, range(50))
            assert client.recv(65536) == numbered(range(1, 51))
    finally:
        done.set()
        writer.join()
