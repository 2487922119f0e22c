"""Accelerate, with two batches accumulated for each step."""

import task
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = task.classifier()
optimizer = torch.optim.SGD(model.parameters(), lr=task.RATE)
points = task.points(2 * task.STEPS * task.BATCH * accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(points, task.BATCH))

losses = []
for inputs, labels in loader:
    with accelerator.accumulate(model):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    losses += accelerator.gather(loss.detach()).tolist()
accelerator.wait_for_everyone()
task.finish(losses, model.parameters())
accelerator.end_training()
