"""Two real hosts on either side of the switch, each in a network namespace of its own."""

import contextlib
import random
import shutil
import socket
import struct
import subprocess
import sys
import threading

import pytest

from softswitch.datapath import CLEAN, Impairment
from softswitch.layout import Call, Key
from softswitch.sockets import UDP_GRO, kernel_passes_udp_batches, open_interface
from tests.support.bmv2_json import router
from tests.support.namespace import Namespace

UDP_SEGMENT = 103
FAR = ("10.0.0.2", 5000)


def open_socket(host, kind):
    link = host.call(socket.socket, socket.AF_INET, kind)
    link.settimeout(60)
    return link


@pytest.fixture
def network():
    with contextlib.ExitStack() as stack:
        try:
            middle, near, far = (
                stack.enter_context(contextlib.closing(Namespace())) for _ in "abc"
            )
        except (PermissionError, FileNotFoundError):
            pytest.skip("needs `ip` and the right to make network namespaces")
        for n, host in ((1, near), (2, far)):
            thread = host.call(threading.get_native_id)
            middle.ip(f"link add p{n} type veth peer name eth netns {thread}", f"link set p{n} up")
            host.ip(
                f"link set eth address 02:00:00:00:00:0{n} up",
                f"address add 10.0.0.{n}/24 dev eth",
                f"neighbour add 10.0.0.{3 - n} lladdr 02:00:00:00:00:0{3 - n} dev eth",
            )
        yield middle, near, far


def route(datapath, middle, impairment=CLEAN):
    router().load(datapath)
    for n in (1, 2):
        link = middle.call(open_interface, f"p{n}")
        datapath.add_port(n, link, entering=impairment, leaving=impairment)
        match = Key("lpm", 32).prefix(0x0A000000 + n, 32)
        datapath.set_entry("routes", [match], 32, Call(1, (n, 0x020000000000 + n)))


def check_tcp(near, far, size):
    data = random.Random(0).randbytes(size)
    with (
        open_socket(far, socket.SOCK_STREAM) as listener,
        open_socket(near, socket.SOCK_STREAM) as sender,
    ):
        listener.bind(FAR)
        listener.listen()
        sender.connect(FAR)
        sending = threading.Thread(target=sender.sendall, args=[data])
        sending.start()
        with listener.accept()[0] as receiver, receiver.makefile("rb") as stream:
            receiver.settimeout(60)
            assert stream.read(size) == data
        sending.join()


def disable_offloads(middle):
    """Without offloads on the way out, the kernel finishes checksums and hosts verify them."""
    if not shutil.which("ethtool"):
        pytest.skip("needs ethtool")
    for name in ("p1", "p2"):
        command = ["ethtool", "-K", name, "tx", "off"]
        middle.call(subprocess.run, command, check=True, capture_output=True)


@pytest.mark.parametrize("offloads", [True, False])
def test_udp_batches_cross_whole(network, bare, start, offloads):
    if not kernel_passes_udp_batches():
        pytest.skip("needs Linux 6.2")
    middle, near, far = network
    if not offloads:
        disable_offloads(middle)
    route(bare, middle)
    start()
    data = random.Random(0).randbytes(50 * 1040 + 33)
    with (
        open_socket(far, socket.SOCK_DGRAM) as receiver,
        open_socket(near, socket.SOCK_DGRAM) as sender,
    ):
        receiver.setsockopt(socket.SOL_UDP, UDP_GRO, 1)
        receiver.bind(FAR)
        sender.sendmsg([data], [(socket.SOL_UDP, UDP_SEGMENT, struct.pack("H", 1040))], 0, FAR)
        assert b"".join(receiver.recv(65536) for _ in range(1 if offloads else 51)) == data
        sender.sendto(b"alone", FAR)
        assert receiver.recv(65536) == b"alone"


def test_tcp_crosses_in_large_frames(network, bare, start):
    middle, near, far = network
    route(bare, middle)
    start()
    check_tcp(near, far, 16 << 20)
    assert bare.port_counts(2).sent < (16 << 20) / 1500 / 4


def test_tcp_survives_loss_and_delay(network, bare, start):
    middle, near, far = network
    disable_offloads(middle)
    route(bare, middle, Impairment(loss=0.005, delay=0.0001))
    start()
    check_tcp(near, far, 1 << 20)


def test_the_wire_carries_tcp_and_stops_on_a_signal(network):
    middle, near, far = network
    command = [sys.executable, "-m", "softswitch.wire", "p1", "p2", "--loss=.01", "--delay=100us"]
    wire = middle.call(subprocess.Popen, command, stdout=subprocess.PIPE, text=True)
    with wire, contextlib.ExitStack() as cleanup:
        cleanup.callback(wire.terminate)
        assert wire.stdout.readline().startswith("ready")
        check_tcp(near, far, 1 << 20)
    assert wire.returncode == 0
