"""What the scripts in this folder learn, and how they print their results.

They all train with plain SGD and without clipping. Adam would hide a sum of the wrong scale.
"""

import hashlib
import itertools
import json
import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import TensorDataset

STEPS, BATCH, RATE = 30, 32, 0.1
FEATURES, WIDTH, CLASSES = 64, 128, 10
GATES = 4, 14


def classifier(width=WIDTH):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(FEATURES, width),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, CLASSES),
    )


def points(count, seed=0):
    """Noisy points round one centre for each class."""
    centres = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(1000))
    draw = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=draw)
    return TensorDataset(centres[labels] + torch.randn(count, FEATURES, generator=draw), labels)


def batch(step, rank):
    return points(BATCH, seed=rank * STEPS + step).tensors


def train_step(model, optimizer, inputs, labels):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    return loss.item()


def report(**values):
    print("\nREPORT", json.dumps(values), flush=True)


def finish(losses, parameters, **more):
    weights = torch.cat([each.detach().flatten() for each in parameters]).numpy()
    report(
        losses=losses,
        weights=hashlib.sha256(weights.tobytes()).hexdigest(),
        model_bytes=weights.nbytes,
        backend=torch.distributed.get_backend(),
        **more,
    )


def _pause_at_gates(folder):
    """Slow the steps down, and after some of them wait for the test to make a file."""
    steps = itertools.count(1)

    def stepped(*_):
        time.sleep(0.1)
        if (step := next(steps)) in GATES:
            print("\nat gate", step, flush=True)
            while not Path(folder, str(step)).exists():
                time.sleep(0.02)

    register_optimizer_step_post_hook(stepped)


if "TASK_GATES" in os.environ:
    _pause_at_gates(os.environ["TASK_GATES"])
