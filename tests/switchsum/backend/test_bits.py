"""Sums have the bits that the first release gave them."""

import hashlib

import numpy as np
import pytest
import torch
import torch.distributed as dist

RELEASED = {
    ("32", 3): "a473b3e71e1470dd",
    ("32", 4): "d236d3dbae034057",
    ("16", 3): "2b771566928095cd",
    ("16", 4): "948fdc80560c89b8",
}


def values(rank, count):
    """Every magnitude from denormals to overflow, made of integers so that all machines agree."""
    index = np.arange(count, dtype=np.uint64)
    noise = (index * 2654435761 + rank * 40503 + 1) ** 2 >> 17
    exponent = index // 512 * 7 % 250 + noise % 6
    bits = (noise >> 3 & 0x807FFFFF | exponent << 23).astype(np.uint32)
    bits[index // 1024 % 5 == 3] &= 0x80000000
    bits[count // 2] = 0x7F800000 * rank % 0xFF000000
    return torch.from_numpy(bits.view(np.float32))


def digest(rank):
    results = hashlib.sha256()
    for count in 1000, 5000, 300_001, 1_500_000:
        for op in "SUM", "AVG", *(["MIN", "MAX", "PRODUCT"] if count == 1000 else []):
            dist.all_reduce(tensor := values(rank, count), getattr(dist.ReduceOp, op))
            results.update(tensor.numpy().tobytes())
    return results.hexdigest()[:16]


@pytest.mark.parametrize(("precision", "world"), RELEASED)
def test_the_bits_are_the_releases(crew, precision, world):
    for path in None, "peer":
        env = {"SWITCHSUM_PRECISION": precision, "SWITCHSUM_PATH": path}
        digests = crew.run(digest, [2, *[1] * (world - 2)], env=env)
        assert digests == [RELEASED[precision, world]] * world
