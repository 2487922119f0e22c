"""A stock DDP step of a small GPT, beside Gloo: `python -m benchmarks.training`."""

import os
import statistics
import time
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.figures import figure, main
from tests.support.labs import Fabric, start_lab
from tests.support.ranks import Crew

FABRIC = Fabric("star:8", rate="100mbit")
TOKENS, CONTEXT, WIDTH = 4096, 32, 256


class Gpt(nn.Module):
    """Four layers, 4.2 million weights."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(TOKENS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 4, nn.LayerNorm(WIDTH), False)

    def forward(self, text):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.layers(self.tokens(text) + self.places.weight, mask, is_causal=True)
        return hidden @ self.tokens.weight.T


def steps(rank, backend):
    dist.init_process_group(backend, os.environ["MEETING"], rank=rank, world_size=8)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(Gpt())
    optimizer, times = torch.optim.AdamW(model.parameters()), []
    for _ in range(8):
        text = torch.randint(TOKENS, (2, CONTEXT + 1))
        dist.barrier()
        began = time.monotonic()
        nn.functional.cross_entropy(model(text[:, :-1]).transpose(1, 2), text[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.monotonic() - began)
    return times[3:]


def step_seconds(fabric, backend):
    with start_lab(fabric) as lab, Crew(lab) as crew:
        times = crew.run(steps, [1] * 8, backend, timeout=None)
    return statistics.median(map(max, zip(*times, strict=True)))


def gpt():
    ours = step_seconds(FABRIC, "switchsum")
    gloo = step_seconds(replace(FABRIC, switch="bridge"), "gloo")
    detail = f"{ours:.3g} s, Gloo {gloo:.3g} s"
    figure("DDP step of a small GPT, 8 hosts, 100mbit", gloo / ours, "×", least=1.4, detail=detail)


if __name__ == "__main__":
    main({"gpt": gpt})
