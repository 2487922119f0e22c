"""The demo's last scene: a job loses the switch twice, and trains on by gossip meanwhile."""

import signal
import time
from collections.abc import Callable

from rich.console import Console

from switchsum.lab import machine
from switchsum.lab.client import Lab
from switchsum.lab.errors import LabError
from switchsum.lab.jobs import Job

_PATIENCE_SECONDS = 120.0
_GOSSIP_SECONDS = 1.5


def play(lab: Lab, console: Console) -> None:
    """Raises `LabError`."""
    console.print("Now a job trains with switchsum.AdaptiveDataParallel in DDP's place.")
    with lab.controller() as controller:
        controller.set_priority("rival", 2)
    command = [*machine.PYTHON, "-m", "switchsum.demo.contestants"]
    with (
        lab.spawn([*command, "learner"], job="learner") as learner,
        lab.spawn([*command, "rival"], job="rival", hosts=lab.hosts[:2]) as rival,
    ):
        _await_line(rival, 0)
        _await_line(learner, 1)
        acts: list[tuple[str, Callable[[], None]]] = [
            ("A job of higher priority takes the slots.", lambda: _cue(rival)),
            ("That job ends.", lambda: _cue(rival)),
            ("The switch is killed.", lambda: lab.kill("s1")),
            ("The switch is back, empty.", lambda: lab.start("s1")),
        ]
        for line, (news, act) in enumerate(acts, 2):
            act()
            began = time.monotonic()
            console.print(f"  {news}")
            paths, steps, weights = zip(*_await_line(learner, line), strict=True)
            took = f"after {time.monotonic() - began:.1f} s"
            if paths[0] == "gossip":
                console.print(f"    The first job gossips {took}, from step {steps[0]}.")
                time.sleep(_GOSSIP_SECONDS)
            elif len(set(weights)) == len(set(steps)) == 1:
                console.print(
                    f"    It is back {took}, at step {steps[0]}; all ranks have the same weights."
                )
            else:
                raise LabError(f"the ranks differ: steps {steps}, weights {weights}")
        _cue(learner)
        for job in learner, rival:
            job.wait(_PATIENCE_SECONDS)
            job.check()


def _cue(job: Job) -> None:
    for rank in job.ranks:
        rank.signal(signal.SIGUSR1)


def _await_line(job: Job, number: int) -> list[list[str]]:
    """The words of that line of each rank's output."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while any(rank.stdout.count("\n") <= number for rank in job.ranks):
        if time.monotonic() > deadline or any(rank.status is not None for rank in job.ranks):
            raise LabError(f"the demo's job has stopped:\n{job}")
        time.sleep(0.02)
    return [rank.stdout.splitlines()[number].split() for rank in job.ranks]
