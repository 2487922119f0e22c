"""DistributedDataParallel, on the backend that is named, if one is."""

import argparse

import task
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--backend")
args = parser.parse_args()

dist.init_process_group(args.backend)
model = DistributedDataParallel(task.classifier())
optimizer = torch.optim.SGD(model.parameters(), lr=task.RATE)
losses = [
    task.train_step(model, optimizer, *task.batch(step, dist.get_rank()))
    for step in range(task.STEPS)
]
dist.barrier()
task.finish(losses, model.parameters())
dist.destroy_process_group()
