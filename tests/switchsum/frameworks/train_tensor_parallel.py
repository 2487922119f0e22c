"""Tensor parallelism: the ranks share each batch, and each holds a part of two layers."""

import os

import task
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
first, last = nn.Linear(task.FEATURES, task.WIDTH), nn.Linear(task.WIDTH, task.CLASSES)
block = nn.Sequential(nn.Linear(task.WIDTH, 256), nn.Tanh(), nn.Linear(256, task.WIDTH))
parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
model = nn.Sequential(first, block, last)
optimizer = torch.optim.SGD(model.parameters(), lr=task.RATE)
losses = [task.train_step(model, optimizer, *task.batch(step, 0)) for step in range(task.STEPS)]
# Nothing but equal sums keeps the copies of these two layers equal.
task.finish(losses, [*first.parameters(), *last.parameters()])
dist.destroy_process_group()
