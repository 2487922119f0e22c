"""DDP that resumes from its last checkpoint, if it has one. With --die-at, rank 1 dies once."""

import argparse
import os
import signal
from pathlib import Path

import task
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

SAVE_EVERY = 10
CHECKPOINT, DIED = Path("checkpoint.pt"), Path("died")

parser = argparse.ArgumentParser()
parser.add_argument("--die-at", type=int, metavar="STEP")
args = parser.parse_args()

dist.init_process_group("gloo")
rank, net, losses = dist.get_rank(), task.classifier(), []
if CHECKPOINT.exists():
    saved = torch.load(CHECKPOINT)
    net.load_state_dict(saved["model"])
    losses = saved["losses"]
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=task.RATE)

for step in range(start := len(losses), task.STEPS):
    if rank == 1 and step == args.die_at and not DIED.exists():
        DIED.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    loss = torch.tensor(task.train_step(model, optimizer, *task.batch(step, rank)))
    dist.all_reduce(loss)
    losses.append(loss.item() / dist.get_world_size())
    if rank == 0 and len(losses) % SAVE_EVERY == 0:
        torch.save({"model": net.state_dict(), "losses": losses}, CHECKPOINT)

task.finish(losses, model.parameters(), resumed_at=start)
dist.destroy_process_group()
