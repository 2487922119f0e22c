"""What the ranks of these tests do on a GPU, or on the CPU in its place."""

import warnings

import torch
from torch import nn

import switchsum
from tests.support.collectives import calls
from tests.support.sums import values

WIDTH = 256
_LONG_CYCLES = 4_000_000_000  # about two seconds


def long_kernel(device):
    """Keep the current stream busy. Return an event that follows that."""
    if device == "cuda":
        torch.cuda._sleep(_LONG_CYCLES)
    return mark(device)


def mark(device):
    (event := torch.get_device_module(device).Event()).record()
    return event


def assert_pending(event, device):
    """The CPU has no queue, so its events have always happened."""
    assert event.query() == (device == "cpu"), "this thread has waited for the kernel"


def strided(tensor):
    """The same values, with gaps between them in memory."""
    return tensor.repeat_interleave(3, -1)[..., ::3]


def check_collectives(device, count, layout=lambda tensor: tensor, dtype=torch.float32, without=""):
    """Call each but the one named `without`, blocking and not."""
    warnings.simplefilter("ignore", FutureWarning)  # some have other names in later torches
    for async_op in False, True:
        for call in calls(count, lambda tensor: layout(tensor.to(device)), dtype):
            if call.name == without:
                continue
            work = call.start(async_op)
            if async_op:
                work.wait()
            call.check(torch.Tensor.cpu)


def net_on(device, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(WIDTH, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, WIDTH)
    return nn.Sequential(*layers).to(device)


def loss_of(model, device, rank, step):
    """Of a model that learns to give its input back."""
    inputs = values(rank, 16 * WIDTH, step).view(16, WIDTH).to(device)
    return nn.functional.mse_loss(model(inputs).float(), inputs)


def weights(net):
    return torch.cat([parameter.detach().reshape(-1).cpu() for parameter in net.parameters()])


def switch_bytes():
    return switchsum.stats()["bytes"]["switch"]
