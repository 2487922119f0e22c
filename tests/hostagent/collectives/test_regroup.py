"""What a host states in a regrouping."""

import numpy as np

from hostagent.engine._native import lib
from hostagent.ipc.queue import Outcome
from tests.support import workloads
from tests.support.hosts import Hosts


def test_a_slot_that_a_later_call_has_taken_is_no_disagreement():
    """The first rank queues more calls than there are slots. The other makes them as they end."""
    count, rng = lib.QUEUE_SLOTS + 40, np.random.default_rng(1)
    sums = [workloads.summed(rng, 2, 16, 40 + number) for number in range(count)]
    sums = [
        each._replace(request=each.request._replace(description=str(n)))
        for n, each in enumerate(sums)
    ]

    def be_rank(rank):
        queue, calls = hosts.queue(rank), [each.prepare(rank) for each in sums]
        submitted = 0
        for number, (call, check) in enumerate(calls):
            while submitted < min(number + (15 if rank else count), count):
                assert queue.submit(calls[submitted][0].native) == Outcome.DONE
                submitted += 1
            hosts.wait(rank, call)
            queue.finish(call.native)
            check()
            if rank == 0:
                lib.journal_trouble(hosts.each[0].journal, lib.TROUBLE_WORN, 0)

    with Hosts([0, 1], 16) as hosts:
        hosts.on_every_rank(be_rank)
        assert hosts.each[0].journal.route.epoch > 2
