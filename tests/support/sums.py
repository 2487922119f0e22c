"""Inputs that differ on every rank, and what their sum must be."""

import hashlib

import torch


def values(rank, count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(1000 * seed + rank))


def digest(tensor):
    return hashlib.sha256(tensor.detach().contiguous().view(torch.uint8).numpy()).hexdigest()


def assert_sum(result, inputs, average=False):
    """Both bounds of 32-bit lanes, and NaN or infinity exactly where the float64 sum has one."""
    rows = torch.stack([row.reshape(-1) for row in inputs]).double()
    world, count = rows.shape
    exact = rows.sum(0) / (world if average else 1)
    result, finite = result.reshape(-1).double(), exact.float().isfinite()
    assert torch.equal(result.isnan(), exact.isnan())
    assert torch.equal(result[~finite].nan_to_num(), exact.float().double()[~finite].nan_to_num())

    magnitudes = rows.nan_to_num(0, 0, 0).abs()
    padded = torch.nn.functional.pad(magnitudes.amax(0), (0, -count % 256)).view(-1, 256)
    largest = padded.amax(1).repeat_interleave(256)[:count]
    rounding = (result.abs() * 2.0**-24).clamp(min=2.0**-150)
    of_block = world**2 * 2.0**-30 * largest
    of_element = 2.0**-14 * magnitudes.sum(0) / (world if average else 1)
    wrong = finite & ~((result - exact).abs() <= of_block.minimum(of_element) + rounding)
    assert not wrong.any(), [
        (at, result[at].item(), rows[:, at].tolist()) for at in wrong.nonzero()[:3, 0].tolist()
    ]
