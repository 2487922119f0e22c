"""Every pair of hosts gets its connections, and both ends agree on what each is for."""

import contextlib
import itertools
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from hostagent.ipc.messages import Host
from hostagent.transport import connector
from hostagent.transport.connector import connect_hosts
from hostagent.transport.handshake import HandshakeError

ADDRESSES = "127.0.0.1", "127.0.0.2"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def listening(stack, routes):
    listeners = [
        [stack.enter_context(socket.create_server((address, 0))) for address in ADDRESSES[:count]]
        for count in routes
    ]
    hosts = [
        Host(agent=str(n), name=f"h{n}", ends=[each.getsockname() for each in own])
        for n, own in enumerate(listeners)
    ]
    return hosts, listeners


def connect(stack, hosts, listeners):
    def be_host(index):
        streams, links = connect_hosts(hosts, index, listeners[index], b"key", 30)
        for purpose, made in enumerate([streams, links]):
            for host, routes in made.items():
                for route, connection in enumerate(routes):  # while others may still be forming
                    stack.enter_context(connection).sendall(bytes([index, host, purpose, route]))
        return streams, links

    with ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(be_host, range(len(hosts))))


def require_routes(made, count):
    for (a, b), purpose in itertools.product(itertools.permutations(range(len(made)), 2), (0, 1)):
        routes = made[a][purpose][b]
        assert len(routes) == count(a, b)
        for route, connection in enumerate(routes):
            connection.settimeout(30)
            assert connection.recv(99) == bytes([b, a, purpose, route])
            assert connection.getsockname()[0] == ADDRESSES[route]
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


@pytest.mark.parametrize("routes", [[1], [1, 1], [2, 2], [2, 1, 2, 2]], ids=str)
def test_a_pair_has_a_spare_if_both_have_an_address_for_it(stack, routes):
    made = connect(stack, *listening(stack, routes))
    require_routes(made, lambda a, b: min(routes[a], routes[b]))


@pytest.mark.parametrize("fault", ["refuses", "is silent"])
def test_both_ends_do_without_a_spare_that_fails(stack, monkeypatch, fault):
    monkeypatch.setattr(connector, "SPARE_SECONDS", 0.2)
    hosts, listeners = listening(stack, [2, 2])
    (wrong := stack.enter_context(socket.socket())).bind((ADDRESSES[1], 0))
    if fault == "is silent":
        wrong.listen()
    hosts[0] = hosts[0].model_copy(update={"ends": (hosts[0].ends[0], wrong.getsockname())})
    require_routes(connect(stack, hosts, listeners), lambda a, b: 1)


@pytest.mark.parametrize("index", [0, 1])
def test_a_host_that_never_comes_is_named(stack, index):
    hosts, listeners = listening(stack, [2, 2])
    with pytest.raises(HandshakeError, match=rf"h{index} .* h{1 - index} .*nothing for 0.2 s"):
        connect_hosts(hosts, index, listeners[index], b"key", 0.2)
