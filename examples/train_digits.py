"""Train a classifier of handwritten digits with stock DistributedDataParallel.

    switchsum run --topo star:4 -- python examples/train_digits.py

Without the import of switchsum and with the backend named gloo, this is an ordinary Gloo script.
"""

import argparse
import hashlib
import statistics
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import switchsum  # noqa: F401

TEST_IMAGES = 360


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a classifier of handwritten digits.")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--width", type=int, default=512, help="units in each hidden layer")
    args = parser.parse_args()

    dist.init_process_group("switchsum")
    torch.manual_seed(0)

    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.data / 16, dtype=torch.float32)[order]
    labels = torch.tensor(digits.target)[order]
    training = TensorDataset(images[TEST_IMAGES:], labels[TEST_IMAGES:])
    sampler: DistributedSampler[int] = DistributedSampler(training)
    loader = DataLoader(training, batch_size=32, sampler=sampler)

    net = nn.Sequential(
        nn.Linear(64, args.width),
        nn.ReLU(),
        nn.Linear(args.width, args.width),
        nn.ReLU(),
        nn.Linear(args.width, 10),
    )
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

    step_times = []
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        losses = []
        for inputs, targets in loader:
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            step_times.append(time.perf_counter() - start)
            losses.append(loss.item())
        schedule.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch + 1}/{args.epochs}: loss {statistics.mean(losses):.4f}")

    weights = nn.utils.parameters_to_vector(net.parameters()).detach().numpy()
    print(f"rank {dist.get_rank()}: weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")
    if dist.get_rank() == 0:
        right = net(images[:TEST_IMAGES]).argmax(dim=1) == labels[:TEST_IMAGES]
        print(
            f"accuracy {right.float().mean():.1%}, "
            f"{statistics.median(step_times) * 1e3:.1f} ms a step, "
            f"{weights.nbytes * len(step_times)} bytes of gradients in {len(step_times)} steps"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
