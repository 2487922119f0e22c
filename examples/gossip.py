"""A job that trains on by gossip while it has no slots. compete.sh runs two of them."""

import argparse
import itertools
import os
import time
from pathlib import Path

import digits
import torch
import torch.distributed as dist
from torch import nn

import switchsum


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--until", type=Path, help="train until this file exists, instead")
    args = parser.parse_args()

    dist.init_process_group("switchsum")
    job, rank, path = os.environ["SWITCHSUM_JOB"], dist.get_rank(), ""
    net = digits.classifier()
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
    model = switchsum.AdaptiveDataParallel(net, optimizer)
    batches = digits.batches(10**9 if args.until else args.steps, rank)
    with model.join():
        for images, labels in itertools.takewhile(
            lambda _: not (args.until and args.until.exists()), batches
        ):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            time.sleep(0.02)  # a larger model's work
            loss.backward()
            optimizer.step()
            switchsum.report(loss)
            if rank == 0 and model.path != path:
                print(f"{job}: on the {(path := model.path)} path", flush=True)
    if rank == 0:
        print(f"{job}: accuracy {digits.accuracy(net):.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
