"""Runs of 16 values that are zero on every rank are not sent, and no bit depends on that."""

import pytest
import torch
import torch.distributed as dist

import switchsum
from tests.support.sums import digest, values

COUNT = 1 << 19


def with_bytes_sent(collective, *tensors):
    before = sum(switchsum.stats()["bytes"].values())
    collective(*tensors)
    return tensors[0], sum(switchsum.stats()["bytes"].values()) - before


def with_runs_of_zeros(rank, dtypes):
    """Gives the digests, and the bytes of each sum as a part of a dense one's."""
    kept = (torch.rand(COUNT // 16, generator=torch.Generator().manual_seed(0)) < 0.25).float()
    kept, digests, parts = kept.repeat_interleave(16), [], []
    for dtype in dtypes:
        dense, sparse = values(rank, COUNT).to(dtype), (values(rank, COUNT) * kept).to(dtype)
        for collective, tensors in [
            (dist.all_reduce, lambda given: [given.clone()]),
            (dist.reduce_scatter_tensor, lambda given: [given.new_empty(COUNT // 2), given]),
        ]:
            _, whole = with_bytes_sent(collective, *tensors(dense))
            result, sent = with_bytes_sent(collective, *tensors(sparse))
            assert not result[kept.view(-1, len(result))[rank * (len(result) < COUNT)] == 0].any()
            digests.append(digest(result))
            parts.append(sent / (whole or 1))
    return digests, parts


@pytest.mark.parametrize("precision", ["32", "16", "8"])
def test_short_runs_of_zeros_are_left_out(crew, precision):
    """A quarter of the runs have values. One host alone sends nothing, so it leaves nothing out."""
    dtypes = [torch.float32, *[torch.bfloat16] * (precision != "32")]
    env = {"SWITCHSUM_PRECISION": precision}
    expected = [digests for digests, _ in crew.run(with_runs_of_zeros, [2], dtypes, env=env)]
    for path in "switch", "peer":
        ranks = crew.run(with_runs_of_zeros, [1, 1], dtypes, env=env | {"SWITCHSUM_PATH": path})
        for (digests, parts), bits in zip(ranks, expected, strict=True):
            assert digests == bits
            assert max(parts) < 0.4, (path, parts)
