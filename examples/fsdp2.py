"""FSDP2 with a replica on each host, sharded over that host's ranks (HSDP).

    switchsum run --topo star:2 --nproc-per-host 2 -- python examples/fsdp2.py

The all-reduce between the replicas goes through the switch, and the gathers go through Gloo.
"""

import os

import digits
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import switchsum


def main() -> None:
    dist.init_process_group("switchsum")
    shards = int(os.environ["LOCAL_WORLD_SIZE"])
    shape = dist.get_world_size() // shards, shards
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    model = digits.classifier()
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for images, labels in digits.batches(40, dist.get_rank()):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    accuracy, sent = digits.accuracy(model), switchsum.stats()["bytes"]["switch"]
    if dist.get_rank() == 0:
        print(f"accuracy {accuracy:.1%}, {sent} bytes through the switch")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
