"""Every collective of torch.distributed, with its tensors and what they must hold afterwards.

for call in calls(count=100):
    call.start()
    call.check()
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp


@dataclass
class Call:
    name: str
    start: Callable  # takes `async_op`, and returns a work or None
    inputs: list
    outputs: list
    expected: list

    def check(self, plain=lambda tensor: tensor):
        for output, expected in zip(self.outputs, self.expected, strict=True):
            assert torch.equal(plain(output), expected), (self.name, output, expected)


def calls(count, make=lambda tensor: tensor, dtype=torch.float32, group=None):
    """`make` turns each plain tensor into the one to pass. Small integers sum exactly anywhere."""
    rank, world = dist.get_rank(group), dist.get_world_size(group)
    ranks, root = range(world), world - 1

    def part(of, to=0):
        return (torch.arange(count) % 5 + 2 * world * of + to).to(dtype)

    def blank(parts=1):
        return make(torch.full((parts * count,), -1).to(dtype))

    def call(function, arguments, inputs, outputs, expected, name="", **named):
        def start(async_op=False):
            return function(*arguments, group=group, async_op=async_op, **named)

        return Call(name or function.__name__, start, inputs, outputs, expected)

    total, mine = sum(part(r) for r in ranks), sum(part(r, rank) for r in ranks)
    everyone, for_me = [part(r) for r in ranks], [part(r, rank) for r in ranks]

    def own():
        return make(part(rank))

    def for_each():
        return [make(part(rank, r)) for r in ranks]

    def whole():
        return make(torch.cat([part(rank, r) for r in ranks]))

    yield call(dist.all_reduce, [x := own()], [], [x], [total])
    yield call(dist.all_reduce, [x := own(), ReduceOp.MAX], [], [x], [part(root)], "maximum")
    yield call(dist.all_reduce_coalesced, [xs := [own(), own()]], [], xs, [total, total])
    yield call(dist.broadcast, [x := own()], [], [x], [part(root)], group_src=root)
    here, x = rank == root, own()
    yield call(dist.reduce, [x], [x] * (not here), [x] * here, [total] * here, group_dst=root)
    yield call(dist.all_gather, [ys := [blank() for _ in ranks], x := own()], [x], ys, everyone)
    y, x = blank(world), own()
    yield call(dist.all_gather_into_tensor, [y, x], [x], [y], [torch.cat(everyone)])
    ys, x = [blank() for _ in ranks if here], own()
    yield call(dist.gather, [x, ys or None], [x], ys, everyone * here, group_dst=root)
    y, xs = blank(), for_each() * here
    yield call(dist.scatter, [y, xs or None], xs, [y], [part(root, rank)], group_src=root)
    yield call(dist.reduce_scatter, [y := blank(), xs := for_each()], xs, [y], [mine])
    yield call(dist.reduce_scatter_tensor, [y := blank(), x := whole()], [x], [y], [mine])
    yield call(dist.all_to_all, [ys := [blank() for _ in ranks], xs := for_each()], xs, ys, for_me)
    y, x = blank(world), whole()
    yield call(dist.all_to_all_single, [y, x], [x], [y], [torch.cat(for_me)])

    sent, received = own(), blank()

    def ring(group, async_op):
        sending = dist.isend(sent, group=group, group_dst=(rank + 1) % world)
        receiving = dist.irecv(received, group=group, group_src=(rank - 1) % world)
        both = _Both(sending, receiving)
        return both if async_op else both.wait()

    yield call(ring, [], [sent], [received], [part((rank - 1) % world)])


class _Both:
    def __init__(self, *works):
        self._works = works

    def wait(self):
        for work in self._works:
            work.wait()
