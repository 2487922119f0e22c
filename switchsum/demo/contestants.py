"""The two jobs of the demo's last scene: `python -m switchsum.demo.contestants learner|rival`.

Each says when it is ready, and takes SIGUSR1 as its next cue.
"""

import hashlib
import logging
import signal
import sys
import threading

import torch
import torch.distributed as dist
from torch import nn

import switchsum


def learner(cue: threading.Event) -> None:
    """Trains until its cue, and prints its path, step and weights whenever the path changes."""
    from sklearn.datasets import load_digits

    dist.init_process_group("switchsum")
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    net = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
    model = switchsum.AdaptiveDataParallel(net, optimizer)
    torch.manual_seed(dist.get_rank())
    step, shown = 0, "peer"
    with model.join():
        while not cue.wait(0.02):  # a larger model's step, without its cost to the other ranks
            picked = torch.randint(len(labels), (32,))
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[picked]), labels[picked])
            loss.backward()
            optimizer.step()
            step += 1
            if model.path not in (shown, "peer"):
                shown = model.path
                weights = nn.utils.parameters_to_vector(net.parameters()).detach().numpy()
                print(shown, step, hashlib.sha256(weights.tobytes()).hexdigest()[:12], flush=True)


def rival(cue: threading.Event) -> None:
    """Holds a process group from one cue to the next."""
    cue.wait()
    cue.clear()
    dist.init_process_group("switchsum")
    cue.wait()


if __name__ == "__main__":
    cued = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: cued.set())
    logging.getLogger("switchsum").setLevel(logging.ERROR)
    print("ready", flush=True)
    {"learner": learner, "rival": rival}[sys.argv[1]](cued)
    dist.destroy_process_group()
