"""FSDP2, with or without mixed precision; HSDP; or DDP with ZeroRedundancyOptimizer."""

import argparse

import task
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("kind", choices=["fsdp2", "mixed", "bfloat16", "hsdp", "zero"])
kind = parser.parse_args().kind

dist.init_process_group("gloo")
model, world = task.classifier(), dist.get_world_size()
if kind == "zero":
    model = DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=task.RATE)
else:
    shape = {"replicas": 2, "shards": world // 2} if kind == "hsdp" else {"shards": world}
    mesh = init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
    policy = {
        "mixed": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "bfloat16": MixedPrecisionPolicy(torch.bfloat16),
    }.get(kind, MixedPrecisionPolicy())
    for module in model[2], model:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.SGD(model.parameters(), lr=task.RATE)
losses = [
    task.train_step(model, optimizer, *task.batch(step, dist.get_rank()))
    for step in range(task.STEPS)
]
task.finish(losses, [each if kind == "zero" else each.full_tensor() for each in model.parameters()])
dist.destroy_process_group()
