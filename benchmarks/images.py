"""Image data sets, as bytes of [count, channels, height, width] and their labels."""

import gzip
import os
from pathlib import Path

import numpy as np
import torch

_FASHION = Path("/usr/share/datasets/fashion-mnist")


def fashion(train):
    """Xiao, Rasul and Vollgraf, 2017."""
    if not _FASHION.is_dir():
        raise SystemExit("this benchmark needs Debian's package dataset-fashion-mnist")

    def read(name, header):
        path = _FASHION / f"{'train' if train else 't10k'}-{name}-ubyte.gz"
        data = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)
        return torch.from_numpy(data.copy())

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def cifar(train):
    """Krizhevsky, 2009. A record is a label and 3,072 bytes."""
    folder, pattern = Path(os.environ["CIFAR10"]), "data_batch_*.bin" if train else "test_batch.bin"
    if not (files := sorted(folder.glob(pattern))):
        raise SystemExit(f"CIFAR10: {folder} has no {pattern}; it needs the binary version")
    records = torch.from_numpy(np.concatenate([np.fromfile(f, np.uint8) for f in files]))
    records = records.view(-1, 3073)
    return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0].long()


DATASETS = {"Fashion-MNIST": fashion, "CIFAR-10": cifar}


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
