"""A script for NCCL, which has never heard of switchsum: `unedited.py DEVICE STORE`."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

device, rank, world = torch.device(sys.argv[1]), int(os.environ["RANK"]), 2
on_gpu = device.type == "cuda"
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group(
    "nccl", sys.argv[2], rank=rank, world_size=world, device_id=device if on_gpu else None
)
ids = [device.index] if on_gpu else None
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Linear(256, 256).to(device), device_ids=ids)
model(torch.full((1, 256), rank + 1.0, device=device)).sum().backward()
dist.barrier(device_ids=ids)
seen = {"backend": dist.get_backend(), "gradients": model.module.weight.grad.unique().tolist()}
dist.destroy_process_group()
print(json.dumps(seen | sys.modules["switchsum"].stats()))
