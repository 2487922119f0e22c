"""Training jobs compete for slots, or for CPUs: `python -m benchmarks.competition [slots|cpu]`.

Every job trains a classifier of digits under DDP for the same number of steps. Sums do not depend
on the path, so a job needs the same steps to reach its target under every policy.
"""

import itertools
import os
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import switchsum
from benchmarks.figures import figure, main
from tests.support.labs import Fabric, start_lab
from tests.support.ranks import Crew, hear, results, tell

SEEDS = (1, 2, 3)
INTERVAL = 0.4  # any shorter, and a job that waits would get its turn before it reached the target
TARGET = 0.25  # the mean training loss of the last WINDOW steps; it starts at 2.3
WINDOW = 5


@dataclass(frozen=True)
class Contest:
    jobs: dict[str, tuple[int, list[int]]]
    """By name: the first job's step at which it arrives, and its ranks on each host."""
    width: int
    batch: int
    steps: int
    learning_rate: float


class Times(NamedTuple):
    arrived: float
    reached: float
    ended: float
    peer: float
    """The part of its bytes that took the peer path until it reached the target."""


def train(rank, world, seed, shape, cues, images, labels):
    width, batch, steps, learning_rate = shape
    images, labels = torch.from_numpy(images), torch.from_numpy(labels)
    torch.manual_seed(seed)
    net = nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )
    optimizer = torch.optim.Adam(net.parameters(), learning_rate, fused=True)
    torch.manual_seed(1000 * seed + rank)
    tell()
    hear()

    dist.init_process_group("switchsum", os.environ["MEETING"], rank=rank, world_size=world)
    model, history = nn.parallel.DistributedDataParallel(net, init_sync=False), []
    for step in range(steps):
        if rank == 0 and step in cues:
            tell()
        picked = torch.randint(len(labels), (batch,))
        loss = nn.functional.cross_entropy(model(images[picked]), labels[picked])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        switchsum.report(loss)
        history.append((time.monotonic(), loss.item(), switchsum.stats()["bytes"]))
    return history


def times_of(arrived, histories):
    steps = list(zip(*histories, strict=True))
    ends = [max(end for end, _, _ in step) for step in steps]
    losses = [statistics.mean(loss for _, loss, _ in step) for step in steps]
    for step in range(WINDOW, len(steps) + 1):
        if statistics.mean(losses[step - WINDOW : step]) <= TARGET:
            sent = histories[0][step - 1][2]
            return Times(
                arrived, ends[step - 1], ends[-1], sent["peer"] / (sum(sent.values()) or 1)
            )
    raise SystemExit(f"a job ended at a loss of {losses[-1]:.3g}, short of its target")


def race(crew, contest, seed, data):
    shape = contest.width, contest.batch, contest.steps, contest.learning_rate
    jobs = {}
    for index, (name, (_, hosts)) in enumerate(contest.jobs.items()):
        cues = [] if index else [step for step, _ in contest.jobs.values() if step]
        arguments = sum(hosts), 10 * seed + index, shape, cues, *data
        jobs[name] = crew.start(train, hosts, *arguments, timeout=None, job=f"{name}-{seed}")
    for rank in (rank for ranks in jobs.values() for rank in ranks):
        rank.hear()
    leader, arrivals = next(iter(jobs.values()))[0], {}
    for name, ranks in jobs.items():
        if arrivals:
            leader.hear()
        arrivals[name] = time.monotonic()
        for rank in ranks:
            rank.tell()
    return {name: times_of(arrivals[name], results(ranks)) for name, ranks in jobs.items()}


def compare(resource, contest, fabrics):
    """The first of `fabrics` is the baseline."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    data = (digits.data / 16).astype("float32"), digits.target
    late, makespan = {}, {}
    print(f"{resource}: seconds from each job's arrival to its target loss / to its end")
    with ExitStack() as stack:
        crews = {}
        for policy, fabric in fabrics.items():
            late[policy], makespan[policy] = [], []
            crews[policy] = stack.enter_context(Crew(stack.enter_context(start_lab(fabric))))
        # The policies take turns, so that a machine whose speed drifts favours none.
        for seed, (policy, crew) in itertools.product(SEEDS, crews.items()):
            jobs = race(crew, contest, seed, data)
            late[policy].append(jobs["late"].reached - jobs["late"].arrived)
            first = min(job.arrived for job in jobs.values())
            makespan[policy].append(max(job.ended for job in jobs.values()) - first)
            each = "   ".join(
                f"{name} {job.reached - job.arrived:5.2f} / {job.ended - job.arrived:5.2f}"
                for name, job in jobs.items()
            )
            whole = f"makespan {makespan[policy][-1]:5.2f}"
            whole += f"   late on the peer path {jobs['late'].peer:.0%}" * (resource == "slots")
            print(f"  {policy:<10} seed {seed}   {each}   {whole}", flush=True)

    baseline, *others = fabrics
    for policy in others:
        judged = policy == "flowcon"
        for what, values, sign, bound in (
            ("late job sooner", late, -100, {"least": 25}),
            ("makespan longer", makespan, 100, {"most": 5}),
        ):
            pairs = zip(values[policy], values[baseline], strict=True)
            changes = [sign * (ours / theirs - 1) for ours, theirs in pairs]
            figure(
                f"{resource}: {what}, {policy} against {baseline}",
                statistics.mean(changes),
                "%",
                detail="by seed " + ", ".join(f"{change:.1f}" for change in changes),
                **(bound if judged else {}),
            )


def slots():
    """Two jobs on hosts of their own. The switch has slots for one and a half at link rate."""
    fabric = Fabric("star:8", rate="100mbit", delay="1ms", slots=500, interval=INTERVAL)
    jobs = {"early": (0, [1] * 4), "late": (42, [0] * 4 + [1] * 4)}
    policies = {name: replace(fabric, policy=name) for name in ("fifo", "fair", "flowcon")}
    compare("slots", Contest(jobs, 512, 16, 96, 1.5e-3), policies)


def cpu():
    """Three jobs on one host, each with a rank for every CPU."""
    fabric = Fabric("star:2", interval=INTERVAL)
    ranks = [len(os.sched_getaffinity(0))]
    jobs = {"first": (0, ranks), "second": (10, ranks), "late": (240, ranks)}
    limited = {name: replace(fabric, policy=name, limit_cpu=True) for name in ("fair", "flowcon")}
    compare("cpu", Contest(jobs, 128, 2048, 400, 6e-4), {"no limits": fabric, **limited})


if __name__ == "__main__":
    main({"slots": slots, "cpu": cpu})
