"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from Debian's dataset-fashion-mnist."""

import gzip
from pathlib import Path

import numpy as np
import torch

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def load(part):
    """The images of "train" or "t10k" as bytes, [count, 1, 28, 28], and their labels."""
    if not FOLDER.is_dir():
        raise SystemExit("this benchmark needs Debian's package dataset-fashion-mnist")

    def read(name, header):
        data = gzip.decompress((FOLDER / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(data, np.uint8, offset=header).copy())

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def scaled(images):
    return images.float().div_(90).sub_(0.8)


def batches(images, labels, size, epochs, seed, rank=0, world=1):
    """One rank's part of each shuffled batch of `size`."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(epochs):
        order = torch.randperm(len(labels), generator=generator)
        for picked in order[: len(labels) // size * size].view(-1, world, size // world)[:, rank]:
            yield scaled(images[picked]), labels[picked]


@torch.no_grad()
def accuracy(net, images, labels):
    """In percent."""
    guesses = torch.cat([net.eval()(scaled(part)).argmax(1) for part in images.split(500)])
    return 100 * (guesses == labels).float().mean().item()
