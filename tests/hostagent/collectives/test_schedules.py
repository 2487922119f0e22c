"""Seeded faults against the real C engine, the real failover and the real compiled pipeline.

Five hosts under two leaves and a root, with two trees and a share for the peer path. Every hop
loses, duplicates, delays and reorders; switches restart empty; leases change over the same slots.
Seeds differ in the codec, and in whether the large collectives are sums, scatters or broadcasts.
"""

import heapq
import itertools
import random
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from controlplane.api import controller_pb2 as pb
from controlplane.entries import Identity, Lease, Neighbour, lease_entries, switch_entries
from hostagent.collectives import switched
from hostagent.collectives.collective import Group
from hostagent.collectives.paths import Paths
from hostagent.group import detector as detector_module
from hostagent.group.detector import FailureDetector
from hostagent.group.layout import GroupError, Layout
from hostagent.group.requests import RequestQueue
from hostagent.ipc.connection import RankConnection
from hostagent.ipc.messages import Host, Join
from hostagent.ipc.queue import Buffer, Call, Outcome, Queue, in_place
from hostagent.ipc.request import Kind, Operation, Request, Type
from hostagent.ipc.udp import open_socket
from p4src import pipeline
from tests.support.codecs import sum_in_lanes
from tests.support.inprocess import MAC, Switch, frame, unframe

HOSTS, LEAF_OF, UPLINK, ROOT = 5, [0, 0, 0, 1, 1], 9, 2
COLLECTIVES = 16


class Fabric:
    """The switches, the links and the controller. It stands in for every PlanWatcher."""

    def __init__(self, seed, hosts, stack, build):
        self._random, self._hosts, self._words = random.Random(seed), hosts, build.words
        self._sockets = [stack.enter_context(open_socket("127.0.0.1")) for _ in range(3)]
        self._ends = [each.getsockname() for each in self._sockets]
        self._identities = [Identity(MAC, *end) for end in self._ends]
        self._switches = [Switch([*range(HOSTS), UPLINK], build) for _ in self._ends]
        self._entries = [[], [], []]
        for switch, identity in zip(self._switches, self._identities, strict=True):
            stack.enter_context(switch.datapath)
            switch.insert(switch_entries(identity, []))
        self._flying, self._order, self._ids = [], itertools.count(), itertools.count(1)
        self._abandoned, self.over = 0, False
        self._grant()

    def watcher(self, host):
        fabric = self

        class View:
            plan = property(lambda _: fabric._plans[LEAF_OF[host]])

            report_rates = None  # which only aggregation servers need

            def abandon(self, version, *_):
                fabric._abandoned = max(fabric._abandoned, version)

        return View()

    def _grant(self):
        for switch, entries in zip(self._switches, self._entries, strict=True):
            switch.delete(entries)
            entries.clear()
        share = self._random.choice([0.5, 0.5, 0.35])
        plans, base = [pb.Plan(), pb.Plan()], self._random.randrange(3)
        for group in 1, 2:
            number, positions = next(self._ids), self._random.randint(1, 20) * 256 // self._words
            root = Neighbour(UPLINK, MAC, *self._ends[ROOT])
            for index, entries in enumerate(self._entries):
                below = self._ends[:ROOT] if index == ROOT else self._hosts
                children = tuple(
                    Neighbour(port, MAC, *end)
                    for port, end in enumerate(below)
                    if index in (ROOT, LEAF_OF[port])
                )
                parent = None if index == ROOT else root
                lease = Lease(number, base, 2 * positions, children, parent, group)
                entries += lease_entries(self._identities[index], lease)
            for plan, (address, port) in zip(plans, self._ends, strict=False):
                plan.version = number
                tree = pb.Tree(lease=number, positions=positions, words=self._words, share=share)
                tree.address, tree.udp_port = address, port
                plan.trees.append(tree)
            base += 2 * positions
        for switch, entries in zip(self._switches, self._entries, strict=True):
            switch.insert(entries)
        self._plans = plans

    def _launch(self, source, destination, payload):
        for _ in range(self._random.choices([0, 1, 2], [3, 92, 5])[0]):
            delay = self._random.choices([0, 0.002, 0.1], [85, 13, 2])[0] * self._random.random()
            packet = source, destination, payload
            heapq.heappush(self._flying, (time.monotonic() + delay, next(self._order), packet))

    def _land(self, source, destination, payload):
        if destination in self._hosts:
            self._sockets[self._ends.index(source)].sendto(payload, destination)
            return
        index = self._ends.index(destination)
        senders = self._hosts if source in self._hosts else self._ends
        port = UPLINK if source == self._ends[ROOT] else senders.index(source)
        for output in self._switches[index].datapath.inject(
            port, frame(source, destination, payload)
        ):
            self._launch(*unframe(output.frame))

        fate = self._random.random() * 256 / self._words
        if fate < 0.0004:
            self._grant()
        elif fate < 0.0008:  # back, empty, and with the entries of the same leases
            self._switches[index].restart()
            self._switches[index].insert(switch_entries(self._identities[index], []))
            self._switches[index].insert(self._entries[index])

    def run(self):
        size = 16 + 4 * self._words
        while not self.over:
            for ready in select.select(self._sockets, [], [], 0.001)[0]:
                batch, source = ready.recvfrom(1 << 16)
                for start in range(0, len(batch), size):
                    self._launch(source, ready.getsockname(), batch[start : start + size])
            while self._flying and self._flying[0][0] <= time.monotonic():
                self._land(*heapq.heappop(self._flying)[2])
            if self._abandoned == self._plans[0].version:
                self._grant()


def inputs(seed, number, host):
    """Whole numbers, times a scale for each block: lanes carry them exactly."""
    shared = np.random.default_rng([seed, number])
    scales = 2.0 ** shared.integers(-30, 30, (shared.integers(1, 120), 1))
    whole = np.random.default_rng([seed, number, host]).integers(-999, 999, (len(scales), 256))
    values = (whole * scales).astype(np.float32)
    if number % 3 == 1:  # blocks that are zero on all hosts, and on some
        values[shared.random(len(values)) < 0.5] = -0.0
        values[host::7] = 0
    if number % 5 == 0 and host == 1:
        values[len(values) // 2, 7] = np.inf
    return values


def precision_of(seed):
    return 8 if seed % 4 == 3 else 32


def submit(queue, seed, number, host):
    """Return the call, where its result will be, and what that must be."""
    if number % 4 == 3:
        rows = [
            np.random.default_rng([seed, number, n]).integers(0, 256, 700) for n in range(HOSTS)
        ]
        values, expected = rows[host].astype(np.uint8), np.bitwise_xor.reduce(rows)
        asked = Request("gather", 600, Kind.EXACT, Operation.BXOR, Type.UINT8, len(values))
        call = Call(asked, in_place(values.ctypes.data, len(values)))
    elif seed % 3 == 1 and number // 4 % 2:
        root = number // 8 * 3
        values, expected = (inputs(seed, number, n).reshape(-1) for n in (host, root))
        asked = Request(f"from {root}", 600, Kind.BROADCAST, values=values.nbytes, root=root)
        address = values.ctypes.data
        call = Call(asked, (address, address, 0, values.nbytes * (host != root)))
    else:
        own = inputs(seed, number, host).reshape(-1)
        rows = [inputs(seed, number, other).reshape(-1) for other in range(HOSTS)]
        expected, kind, wanted = sum(rows), Kind.SUM, range(len(own))
        if precision_of(seed) == 8:  # the block with the infinity is summed exactly
            exact = np.isinf(expected).nonzero()[0] // 1024
            rounded = ~np.isin(np.arange(len(own)) // 1024, exact)
            expected[rounded] = sum_in_lanes(rows, 8)[rounded]
        if seed % 3 == 2:
            kind, wanted = Kind.SCATTER, range(*(len(own) * n // HOSTS for n in (host, host + 1)))
        places = 0, 0, wanted.start, wanted.stop
        call = Call(Request(f"sum {number}", 600, kind, values=len(own)), places)
        assert queue.reserve(call.native) == Outcome.DONE
        buffer = Buffer(call)
        buffer.declare_zeros(buffer.enough_zeros * (number % 3 == 1))
        (values := buffer.values)[:] = own
        buffer.publish(0, len(own))
        values, expected = (each[wanted.start : wanted.stop] for each in (values, expected))
    assert queue.submit(call.native) == Outcome.DONE
    return call, values, expected


def be_rank(seed, host, queue):
    number = 0
    while number < COLLECTIVES:
        # The agent sees some of the sums up to the next gathering wait behind this one.
        late = random.Random(f"{seed} {number} {host}").random() < 0.1
        seen = max(3 - number % 4 - late, 1)
        for call, values, expected in [submit(queue, seed, number + n, host) for n in range(seen)]:
            while (outcome := queue.wait(call.native)) != Outcome.DONE:
                assert outcome != Outcome.STOPPED
            assert np.array_equal(values, expected)
            queue.finish(call.native)
        number += seen


def be_host(seed, host, udp, streams, watcher):
    hosts = [Host(agent=str(n), name=f"h{n}", ends=[("a", 1)]) for n in range(HOSTS)]
    order = list(range(HOSTS))
    secrets = {"key": "k", "controller": None, "token": None, "ca": None}
    secrets["precision"] = precision_of(seed)
    layout = Layout(
        Join(job="j", rank=host, hosts=hosts, placement=order, labels=order, timeout=9, **secrets)
    )
    queue, (own, theirs) = Queue(layout.codec), socket.socketpair()
    ranks = {host: RankConnection(theirs)}
    socket.send_fds(own, [b"J"], [queue.descriptor])
    ranks[host].receive_any()
    requests = RequestQueue(layout, ranks)
    detector = FailureDetector(layout, ranks, requests, streams)
    paths = Paths(Group(layout, requests, detector), watcher, udp, lambda path, reason: None)
    detector.start(lambda: None)
    with own, theirs, ThreadPoolExecutor(1) as pool:
        rank = pool.submit(be_rank, seed, host, queue)
        rank.add_done_callback(lambda _: detector.stop("the test is over"))
        try:
            with pytest.raises(GroupError, match="the test is over"):
                paths.serve()
        finally:
            detector.stop("the agent has failed", at=requests.number)
            queue.stop()
            detector.close()
            paths.close()
        rank.result()
    requests.close()
    queue.close()
    return queue.totals


def run_schedule(seed, build):
    with ExitStack() as stack:
        udps = [stack.enter_context(open_socket("127.0.0.1")) for _ in range(HOSTS)]
        fabric = Fabric(seed, [udp.getsockname() for udp in udps], stack, build)
        streams = [{} for _ in udps]
        for a, b in itertools.combinations(range(HOSTS), 2):
            streams[a][b], streams[b][a] = ([end] for end in socket.socketpair())
        network = threading.Thread(target=fabric.run)
        network.start()
        stack.callback(network.join)
        stack.callback(setattr, fabric, "over", True)
        pool = stack.enter_context(ThreadPoolExecutor(HOSTS))
        watchers = map(fabric.watcher, range(HOSTS))
        return list(pool.map(be_host, [seed] * HOSTS, range(HOSTS), udps, streams, watchers))


@pytest.mark.parametrize(
    ("build", "seed"),
    [
        *(("v1model-256", seed) for seed in range(16)),
        *(
            pytest.param(f"standin-{32 << seed % 2}", seed, marks=pytest.mark.slow)
            for seed in range(8)
        ),
    ],
)
def test_every_sum_is_exact(build, seed, monkeypatch):
    monkeypatch.setattr(switched, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(detector_module, "BEAT_SECONDS", 0.05)
    for totals in run_schedule(seed, pipeline.load(pipeline.COMPILED / build)):
        assert totals.switch_bytes > 0
        assert totals.retransmits > 0
