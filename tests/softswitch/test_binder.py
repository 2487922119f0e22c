"""A guarded UDP port: who gets an inner address, and who gets nothing."""

import contextlib
import socket
import struct
import threading
import time

import pytest

from p4src import binding
from p4src.binding import Kind, Message
from softswitch import binder
from softswitch.sockets import open_udp
from tests.support.bmv2_json import assign, reflector

SECRET, SIZE, UDP_SEGMENT = bytes(range(32)), 200, 103
FIRST, SECOND = (binding.pack_inner("240.0.0.1", port) for port in (1, 2))


class Server:
    """Its program returns each packet, with the sender's inner port as its first word."""

    def __init__(self, stack, datapath, host):
        program = reflector()
        program.run(assign("data.word", "udp.dst"))
        program.load(datapath)
        self.stack, self.skipped = stack, 0
        self.link = open_udp(f"{host}:0", guarded=True)
        guard = binder.Binder(datapath, 0, self.link, SECRET, self.clock)
        (thread := threading.Thread(target=guard.run)).start()
        stack.callback(thread.join)
        stack.callback(guard.stop)

    def clock(self):
        return time.monotonic_ns() + int(self.skipped * 1e9)

    def client(self):
        client = self.stack.enter_context(socket.socket(self.link.family, socket.SOCK_DGRAM))
        client.settimeout(30)
        client.connect(self.link.getsockname())
        return client


@pytest.fixture(params=["127.0.0.1", "[::1]"])
def server(request, bare, start):
    with contextlib.ExitStack() as stack:
        if not socket.has_dualstack_ipv6() and "[" in request.param:
            pytest.skip("needs IPv6")
        server = Server(stack, bare, request.param)
        start()
        yield server


def ask(client, message, size=0):
    client.send(message.pack(size))
    return Message.parse(client.recv(2000))


def answer_for(client, inner, secret=SECRET):
    challenge = ask(client, Message(Kind.HELLO))
    return challenge._replace(kind=Kind.ANSWER, inner=inner).signed(binding.key_for(secret, inner))


def bind(client, inner):
    accept = ask(client, answer := answer_for(client, inner))
    assert accept.kind is Kind.ACCEPT and accept.proves(binding.key_for(SECRET, inner))
    return answer


def replies(client, *datagrams):
    """All that they bring, ahead of the reply to a hello that follows them."""
    for datagram in datagrams:
        client.send(datagram)
    client.send(Message(Kind.HELLO).pack())
    found = [client.recv(2000)]
    client.settimeout(0.1)
    with contextlib.suppress(TimeoutError):
        while True:
            found.append(client.recv(2000))
    client.settimeout(30)
    return found[:-1]


def seen_as(client):
    """The inner port under which the program sees the client, or None if it gets a challenge."""
    client.send(bytes(SIZE))
    reply = client.recv(2000)
    return None if Message.parse(reply) else int.from_bytes(reply[:4])


def test_only_those_who_answer_reach_the_program(server):
    first, second, stranger = (server.client() for _ in range(3))
    bind(first, FIRST)
    bind(second, SECOND)
    assert not replies(stranger, answer_for(stranger, FIRST, secret=bytes(32)).pack())
    assert [seen_as(each) for each in (first, second, stranger)] == [1, 2, None]


def test_a_ticket_is_good_for_its_own_address_only(server):
    tenant = server.client()
    theirs = answer_for(tenant, SECOND)._replace(inner=FIRST)
    assert not replies(tenant, theirs.pack(), theirs.signed(binding.key_for(SECRET, SECOND)).pack())


def test_an_answer_that_was_overheard_is_useless_elsewhere(server):
    host, stranger = server.client(), server.client()
    answer = answer_for(host, FIRST)
    assert not replies(stranger, answer.pack())  # even if it comes first
    assert ask(host, answer).kind is Kind.ACCEPT
    own = ask(stranger, Message(Kind.HELLO))
    mixed = answer._replace(stamp=own.stamp, cookie=own.cookie)
    assert not replies(stranger, answer.pack(), mixed.pack())
    assert (seen_as(host), seen_as(stranger)) == (1, None)


def test_a_binding_moves_and_no_old_answer_moves_it_back(server):
    before, after = server.client(), server.client()
    old = bind(before, FIRST)
    bind(after, FIRST)
    assert not replies(before, old.pack())
    assert (seen_as(before), seen_as(after)) == (None, 1)


def test_an_address_that_passes_to_another_host_leaves_the_first(server):
    client = server.client()
    old = bind(client, FIRST)
    bind(client, SECOND)
    assert not replies(client, old.pack())
    assert seen_as(client) == 2
    bind(elsewhere := server.client(), FIRST)
    assert (seen_as(client), seen_as(elsewhere)) == (2, 1)


def test_challenges_and_bindings_expire(server):
    idle, renewing, late = (server.client() for _ in range(3))
    bind(idle, FIRST)
    bind(renewing, SECOND)
    stale = answer_for(late, binding.pack_inner("240.0.0.1", 3))
    server.skipped = binding.LIFETIME_SECONDS - 20
    assert not replies(late, stale.pack())
    bind(renewing, SECOND)
    server.skipped = binding.LIFETIME_SECONDS + 1
    assert not replies(late)
    bind(late, stale.inner)  # after the sweep that the hello has caused
    assert (seen_as(idle), seen_as(renewing)) == (None, 2)


def test_no_reply_is_longer_than_its_cause_or_answers_a_reply(server):
    client = server.client()
    hello = Message(Kind.HELLO).pack()
    short = [b"", b"x", hello[:-1]]
    assert not replies(client, *short, Message(Kind.CHALLENGE).pack(), Message(Kind.ACCEPT).pack())
    assert [len(each) for each in replies(client, hello + bytes(900))] == [len(hello)]
    answer = answer_for(client, FIRST)
    sizes = [len(each) for each in replies(client, answer.pack(), answer.pack(1040))]
    assert sizes == [len(hello), 1040]


def test_batches_pass_whole_and_a_message_at_their_end_is_heard(server):
    client = server.client()
    bind(client, FIRST)
    segments = [(socket.SOL_UDP, UDP_SEGMENT, struct.pack("H", SIZE))]
    client.sendmsg([bytes(50 * SIZE), Message(Kind.HELLO).pack()], segments)
    sizes = sorted(len(client.recv(2000)) for _ in range(51))
    assert sizes == [binding.MESSAGE_BYTES] + [SIZE] * 50
