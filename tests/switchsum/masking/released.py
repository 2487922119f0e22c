"""`python released.py FILE` writes a checkpoint of a masked run, and how that run went on."""

import copy
import sys

import torch
from torch import nn

import switchsum

BEFORE, AFTER = range(6), range(6, 14)


def plain(seed):
    torch.manual_seed(seed)
    encoder = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    return nn.Sequential(nn.Conv1d(4, 12, 1), encoder, nn.Linear(16, 11)).double()


def build(seed):
    optimizer = torch.optim.AdamW((net := plain(seed)).parameters(), 0.01)
    return net, optimizer, switchsum.BlockMasking(net, optimizer, block=4, every=4, regrow=0.2)


def train(net, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        x = torch.randn(
            3, 4, 16, generator=torch.Generator().manual_seed(step), dtype=torch.float64
        )
        net(x).sin().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    parts = build(seed=0)
    train(*parts[:2], BEFORE)
    saved = copy.deepcopy([part.state_dict() for part in parts])
    train(*parts[:2], AFTER)
    torch.save({"saved": saved, "continued": parts[0].state_dict()}, sys.argv[1])
