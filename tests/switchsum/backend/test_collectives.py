"""Everything that torch.distributed offers besides all-reduce."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

import switchsum
from tests.support.sums import assert_sum, values


def strided(tensor):
    """The same values, with gaps between them in memory."""
    return tensor.repeat_interleave(3, -1)[..., ::3]


def others(rank):
    world = dist.get_world_size()
    for count, shape in [(6, torch.clone), (6000, torch.clone), (600, strided)]:
        inputs = [values(r, count) for r in range(world)]
        mine, total = inputs[rank], sum(inputs)
        parts = mine.chunk(world)

        def blank(size=count, shape=shape):
            return shape(torch.zeros(size))

        dist.broadcast(tensor := shape(mine), 1)
        assert torch.equal(tensor, inputs[1])
        dist.reduce(tensor := shape(mine), 2)
        assert rank != 2 or torch.allclose(tensor, total, atol=1e-5)
        dist.all_gather(gathered := [blank() for _ in inputs], shape(mine))
        assert torch.equal(torch.cat(gathered), torch.cat(inputs))
        dist.all_gather_into_tensor(tensor := blank(world * count), shape(mine))
        assert torch.equal(tensor, torch.cat(inputs))
        dist.gather(shape(mine), gathered := [blank() for _ in inputs] if rank == 0 else None)
        assert rank or torch.equal(torch.cat(gathered), torch.cat(inputs))
        dist.scatter(tensor := blank(), [*map(shape, inputs)] if rank == 1 else None, 1)
        assert torch.equal(tensor, mine)
        dist.reduce_scatter(tensor := blank(count // world), [*map(shape, parts)])
        torch.testing.assert_close(tensor, total.chunk(world)[rank])
        dist.reduce_scatter_tensor(tensor := blank(count // world), shape(mine), dist.ReduceOp.AVG)
        torch.testing.assert_close(tensor, total.chunk(world)[rank] / world)
        swapped = torch.cat([x.chunk(world)[rank] for x in inputs])
        dist.all_to_all_single(tensor := blank(), shape(mine))
        assert torch.equal(tensor, swapped)
        dist.all_to_all(gathered := [blank(count // world) for _ in inputs], [*map(shape, parts)])
        assert torch.equal(torch.cat(gathered), swapped)

        sending = dist.isend(shape(mine), (rank + 1) % world)
        tensor = blank()
        assert dist.recv(tensor) == (rank - 1) % world
        sending.wait()
        assert torch.equal(tensor, inputs[rank - 1])
        dist.barrier()

    dist.all_gather_object(objects := [None] * world, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * r} for r in range(world)]
    dist.broadcast_object_list(objects := [rank], 2)
    assert objects == [2]
    assert dist.get_backend() == "switchsum"


def test_other_collectives_also_on_strided_tensors(crew):
    crew.run(others, [1, 2])


def functional(rank):
    import torch.distributed._functional_collectives as fc

    world, group = dist.get_world_size(), dist.group.WORLD
    inputs = [values(r, 30_000) for r in range(world)]
    assert_sum(fc.all_reduce(inputs[rank], "sum", group) + 0, inputs)
    for total in fc.all_reduce_coalesced([inputs[rank], inputs[rank].clone()], "avg", group):
        assert_sum(total + 0, inputs, average=True)
    assert torch.equal(fc.all_gather_tensor(inputs[rank], 0, group) + 0, torch.cat(inputs))
    scattered = fc.reduce_scatter_tensor(inputs[rank], "sum", 0, group) + 0
    torch.testing.assert_close(scattered, sum(inputs).chunk(world)[rank])
    return switchsum.stats()["bytes"]["switch"]


def test_functional_collectives(crew):
    assert min(crew.run(functional, [1, 1])) > 3 * 120_000


def coalesced(rank):
    """Every call keeps its place behind a broadcast that rank 0 has had to queue."""
    import torch.distributed._functional_collectives as fc

    world, group, token = dist.get_world_size(), dist.group.WORLD, torch.zeros(1)
    inputs = [[values(r, 6 * count, count) for count in (1, 3000)] for r in range(world)]
    columns, mine = list(zip(*inputs, strict=True)), list(map(strided, inputs[rank]))
    if rank:
        dist.recv(token, 0)
    first = dist.broadcast(told := torch.full((10,), rank + 1.0), 0, async_op=True)
    gathered = fc.all_gather_into_tensor_coalesced(inputs[rank], group)
    scattered = fc.reduce_scatter_tensor_coalesced(inputs[rank], "avg", [0, 0], group)
    lists = [[torch.empty_like(t) for t in inputs[r]] for r in range(world)]
    future = dist.all_gather_coalesced(lists, mine, async_op=True)
    if rank == 0:
        for other in range(1, world):
            dist.send(token, other)

    assert first.wait() and told.eq(1).all()
    for column, whole, part in zip(columns, gathered, scattered, strict=True):
        assert torch.equal(whole + 0, torch.cat(column))
        torch.testing.assert_close(part + 0, (sum(column) / world).chunk(world)[rank])
    future.wait()
    torch.testing.assert_close(lists, inputs, rtol=0, atol=0)


def test_coalesced_collectives_keep_their_place_in_the_queue(crew):
    crew.run(coalesced, [1, 2])


def queued(rank):
    world, sizes = dist.get_world_size(), [300_000, 5, 2000, 0, 900_000, 70] * 5
    tensors = [values(rank, size, seed) for seed, size in enumerate(sizes)]
    works = []
    for index, tensor in enumerate(tensors):
        works.append(dist.all_reduce(tensor, async_op=True))
        if index % 7 == 0:
            works.append(dist.broadcast(torch.zeros(10), 0, async_op=True))
    assert works[-1].get_future().then(lambda done: done.value()[0]).wait() is not None
    for work in reversed(works):
        assert work.wait() and work.is_completed()
    for seed, tensor in enumerate(tensors):
        if len(tensor):
            assert_sum(tensor, [values(r, len(tensor), seed) for r in range(world)])

    # An asynchronous call returns before the other ranks have made theirs.
    tensor, token = values(rank, 50_000), torch.zeros(1)
    if rank:
        dist.recv(token, 0)
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        for other in range(1, world):
            dist.send(token, other)
    work.wait()
    assert_sum(tensor, [values(r, 50_000) for r in range(world)])


def test_asynchronous_collectives_queue(crew):
    crew.run(queued, [1, 1, 1])


def several_groups(rank):
    members = [[0, 1], [2, 3], [0, 2, 3], [1]]
    groups = [(ranks, dist.new_group(ranks)) for ranks in members] + [(range(4), None)]
    started = []
    for seed, (ranks, group) in enumerate(groups):
        if rank in ranks:
            tensor = values(rank, 400_000, seed)
            started.append(
                (seed, ranks, tensor, dist.all_reduce(tensor, group=group, async_op=True))
            )
    for seed, ranks, tensor, work in started:
        work.wait()
        assert_sum(tensor, [values(r, 400_000, seed) for r in ranks])
    if rank < 2:
        dist.destroy_process_group(groups[0][1])
    dist.all_reduce(total := torch.ones(()), group=dist.new_group(backend="gloo"))
    dist.all_reduce(total)
    return total.item()


def test_several_groups_at_once(crew):
    assert crew.run(several_groups, [1, 1, 1, 1]) == [16] * 4


def again(rank):
    for turn in range(3):
        meeting = f"{os.environ['MEETING']}-{turn}"
        dist.init_process_group("switchsum", meeting, timedelta(seconds=60), 2, rank)
        dist.all_reduce(tensor := torch.full((5000,), rank + turn + 0.0))
        assert tensor.eq(1 + 2 * turn).all()
        dist.destroy_process_group()
    return len(os.listdir("/proc/self/fd"))


def test_a_group_can_be_made_again(crew):
    assert max(crew.run(again, [1, 1], timeout=None)) < 30
