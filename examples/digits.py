"""Data and a model for the shorter examples."""

from collections.abc import Iterator

import torch
from sklearn.datasets import load_digits
from torch import nn

_TEST_IMAGES = 360
_digits = load_digits()
_order = torch.randperm(len(_digits.target), generator=torch.Generator().manual_seed(0))
_images = torch.tensor(_digits.data / 16, dtype=torch.float32)[_order]
_labels = torch.tensor(_digits.target)[_order]


def classifier(width: int = 256) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


def batches(steps: int, rank: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    draw = torch.Generator().manual_seed(rank)
    for _ in range(steps):
        picked = torch.randint(_TEST_IMAGES, len(_labels), (32,), generator=draw)
        yield _images[picked], _labels[picked]


@torch.no_grad()
def accuracy(model: nn.Module) -> float:
    right = model(_images[:_TEST_IMAGES]).argmax(dim=1) == _labels[:_TEST_IMAGES]
    return float(right.float().mean())
