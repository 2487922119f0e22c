"""One replica of a job that survives the death of others, under torchft. replicas.sh runs four."""

import argparse
import hashlib
import time

import digits
import torch
import torch.distributed as dist
import torchft
from torch import nn

import switchsum


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("number", type=int)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    dist.init_process_group("gloo")  # this replica's own ranks; the Manager uses its store
    net = digits.classifier()
    adam = torch.optim.Adam(net.parameters(), lr=1e-3)

    def load(saved: dict[str, dict[str, object]]) -> None:
        net.load_state_dict(saved["net"])
        adam.load_state_dict(saved["adam"])

    manager = torchft.Manager(
        pg=(group := switchsum.torchft_group(timeout=30)),
        load_state_dict=load,
        state_dict=lambda: {"net": net.state_dict(), "adam": adam.state_dict()},
        min_replica_size=2,
        replica_id=f"replica{args.number}",
    )
    model = torchft.DistributedDataParallel(manager, net)
    optimizer = torchft.Optimizer(manager, adam)
    lost, shown = 0, 0
    for images, labels in digits.batches(10**9, args.number):
        step = manager.current_step()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        time.sleep(0.02)  # a larger model's work
        optimizer.step()
        lost += manager.current_step() == step
        if manager.num_participants() != shown:
            shown = manager.num_participants()
            print(f"replica {args.number}: {shown} replicas at step {step}", flush=True)
        if manager.current_step() >= args.steps and shown == args.replicas:
            break
    weights = hashlib.sha256(nn.utils.parameters_to_vector(net.parameters()).detach().numpy())
    print(
        f"replica {args.number}: accuracy {digits.accuracy(net):.1%}, lost {lost} steps, ended on "
        f"the {switchsum.stats()['path']} path with weights {weights.hexdigest()[:8]}"
    )
    manager.shutdown()
    group.shutdown()


if __name__ == "__main__":
    main()
