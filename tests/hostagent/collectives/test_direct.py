"""Floats that go straight to a chunk's root give the bits that lanes round the ring give."""

import numpy as np
import pytest

from hostagent.collectives import routes
from hostagent.engine._native import lib
from hostagent.ipc.request import Kind, Operation, Request
from tests.support import damage, workloads
from tests.support.hosts import Hosts

COUNT = (1 << 20) + 77  # large enough to be timed, with a short last block


def rows_of(world, seed):
    """Every magnitude, with zeros, values that cancel and some that are not finite."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(world, COUNT)).astype(np.float32)
    wild = rng.integers(0, 1 << 32, (world, 20_000), np.uint32).view(np.float32)
    rows[:, rng.choice(COUNT, 20_000, replace=False)] = wild
    rows[:, ::7] = 0
    rows[1, 5::11] = -rows[0, 5::11]
    return rows


def summed(placement, rows, operation, times):
    """Each run's result, which all ranks must share, and whether it went directly."""
    request = Request("sum", workloads.TIMEOUT, Kind.SUM, operation, values=COUNT)
    collective, runs = workloads.Collective(request, rows, None), []
    with Hosts(placement, 32) as hosts:
        journal, results = hosts.each[0].journal, {}

        def be_rank(rank):
            call, _ = collective.prepare(rank)
            outcome = hosts.queue(rank).run(call.native, call.packed, *call.places)
            hosts.wait(rank, call, outcome)
            results[rank] = call.owner[1].tobytes()

        for _ in range(times):
            first = journal.planned
            hosts.on_every_rank(be_rank)
            numbers = range(first, journal.planned)[-lib.JOURNAL_MESSAGES :]
            (bits,) = set(results.values())
            runs.append((bits, any(damage.message_of(journal, n).gathers for n in numbers)))
    return runs


@pytest.mark.parametrize(("world", "operation"), [(2, Operation.SUM), (5, Operation.AVG)])
def test_the_bits_are_the_rings(world, operation, monkeypatch):
    monkeypatch.setattr(routes, "FAST_BITS", 0)
    rows = rows_of(world, seed=world)
    [(expected, direct)] = summed([0] * world, rows, operation, 1)
    assert not direct
    runs = summed(list(range(world)), rows, operation, 4)
    assert {bits for bits, _ in runs} == {expected}
    assert [direct for _, direct in runs] == [world == 2] * 2 + [True] * 2


def test_more_than_two_hosts_keep_to_the_ring_on_slow_links(monkeypatch):
    monkeypatch.setattr(routes, "FAST_BITS", 1e15)
    runs = summed([0, 1, 2], rows_of(3, seed=0), Operation.SUM, 4)
    assert not any(direct for _, direct in runs)
