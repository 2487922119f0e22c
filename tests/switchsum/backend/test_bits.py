"""Sums in narrow lanes, and of evenly scaled values, have the bits that the first release gave.

Second sums have changed the others. Their bits too are the same on every path and spread.
"""

import hashlib

import numpy as np
import pytest
import torch
import torch.distributed as dist

EVEN, MIXED = 6, 60  # how many powers of two a block's values span; second sums begin near 16
RELEASED = {
    ("32", 3, EVEN): "a473b3e71e1470dd",
    ("32", 4, EVEN): "d236d3dbae034057",
    ("16", 3, EVEN): "2b771566928095cd",
    ("16", 4, EVEN): "948fdc80560c89b8",
    ("16", 3, MIXED): "d1b4b31039178dea",
    ("8", 3, EVEN): "8a2c4d41b4bb3a19",
    ("8", 4, MIXED): "586c29fe14b49c06",
}
REFINED = {
    3: "b08f7fc38b6ea410",
    4: "f7a479cbf6e6ceee",
}  # by ranks, of mixed scales in 32-bit lanes


def values(rank, count, span):
    """Every magnitude from denormals to overflow, made of integers so that all machines agree."""
    index = np.arange(count, dtype=np.uint64)
    noise = (index * 2654435761 + rank * 40503 + 1) ** 2 >> 17
    exponent = index // 512 * 7 % (256 - span) + noise % span
    bits = (noise >> 3 & 0x807FFFFF | exponent << 23).astype(np.uint32)
    bits[index // 1024 % 5 == 3] &= 0x80000000
    bits[count // 2] = 0x7F800000 * rank % 0xFF000000
    return torch.from_numpy(bits.view(np.float32))


def digest(rank, span):
    results = hashlib.sha256()
    for count in 1000, 5000, 300_001, *[1_500_000] * (span == EVEN):
        for op in "SUM", "AVG", *(["MIN", "MAX", "PRODUCT"] if count == 1000 else []):
            dist.all_reduce(tensor := values(rank, count, span), getattr(dist.ReduceOp, op))
            results.update(tensor.numpy().tobytes())
    return results.hexdigest()[:16]


@pytest.mark.parametrize(("precision", "world", "span"), RELEASED)
def test_the_bits_are_the_releases(crew, precision, world, span):
    for path in None, "peer":
        env = {"SWITCHSUM_PRECISION": precision, "SWITCHSUM_PATH": path}
        digests = crew.run(digest, [2, *[1] * (world - 2)], span, env=env)
        assert digests == [RELEASED[precision, world, span]] * world


@pytest.mark.parametrize("world", REFINED)
def test_refined_sums_have_the_same_bits_on_every_path_and_spread(crew, world):
    for per_host, path in ([1] * world, None), ([1] * world, "peer"), ([1, world - 1], None):
        digests = crew.run(digest, per_host, MIXED, env={"SWITCHSUM_PATH": path})
        assert digests == [REFINED[world]] * world
