"""Trains the example twice, and shows what the switch changed."""

import os
import re
import statistics
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from switchsum.demo import scene
from switchsum.lab import machine
from switchsum.lab.client import Lab
from switchsum.lab.errors import LabError
from switchsum.lab.fabric import Fabric
from switchsum.lab.jobs import STDOUT
from switchsum.lab.launch import start_lab

# One job can use all these slots, and under this policy it takes them.
FABRIC = Fabric("star:4", rate="100mbit", slots=512, policy="fifo")
SCRIPT = Path(__file__).with_name("train_digits.py")

_EPOCH = re.compile(r"epoch (\d+)/\d+: (loss \S+)")
_SUMMARY = re.compile(r"accuracy ([\d.]+)%, ([\d.]+) ms a step, (\d+) bytes of gradients")


@dataclass(frozen=True)
class _Training:
    accuracy: float
    step_ms: float
    gradient_bytes: int
    sent_per_host: float | None
    """None on loopback, where hosts have no interface of their own."""


def gloo_version(script: str) -> str:
    """The script without its import of switchsum, and with the other backend's name."""
    return re.sub(r"(?m)^import switchsum\b.*$", "", script).replace('"switchsum"', '"gloo"')


def show(epochs: int) -> None:
    """Run the demo. Raises `LabError`."""
    console = Console(highlight=False)
    console.print("Training a digit classifier with stock DistributedDataParallel on 4 hosts.")
    try:
        machine.isolation()
    except LabError as reason:
        loopback = True
        console.print(
            f"This runs on loopback, with the same P4 program behind a UDP socket: {reason}. "
            "There are no links here, so the times say nothing about a network.",
            markup=False,
        )
    else:
        loopback = False
        console.print(f"They sit in a Mininet lab, around one switch, on {FABRIC.rate} links.")
    columns = TextColumn("{task.description:9}"), BarColumn(), MofNCompleteColumn()
    note = TextColumn("epochs  {task.fields[note]}")
    with ExitStack() as stack:
        with Progress(*columns, note, console=console, refresh_per_second=2) as progress:
            bridges = replace(FABRIC, switch="bridge")
            with start_lab(bridges, loopback=loopback, agents=False) as lab:
                gloo = _train(lab, "gloo", epochs, progress)
            lab = stack.enter_context(start_lab(FABRIC, loopback=loopback))
            ours = _train(lab, "switchsum", epochs, progress)
        console.print(_table({"Gloo": gloo, "switchsum": ours}))
        gain = gloo.step_ms / ours.step_ms
        console.print(f"Through the switch, a step ran at {gain:.2f} times the speed.\n")
        scene.play(lab, console)


def _train(lab: Lab, backend: str, epochs: int, progress: Progress) -> _Training:
    task = progress.add_task(backend, total=epochs, note="starting")
    script, output = SCRIPT.read_text("utf-8"), []
    if backend == "gloo":
        script = gloo_version(script)

    def relay(stream: int, lines: bytes) -> None:
        for line in os.fsdecode(lines).splitlines():
            output.append(line)
            if epoch := _EPOCH.match(line):
                progress.update(task, completed=int(epoch[1]), note=epoch[2])
            if stream != STDOUT or (epoch and not progress.console.is_terminal):
                progress.console.print(f"{backend}: {line}", markup=False)

    command = [*machine.PYTHON, "-c", script, f"--epochs={epochs}"]
    lab.run(command, env={"SWITCHSUM_ENABLE": "0", "SWITCHSUM_SUMMARY": "0"}, relay=relay).check()
    sent = None if lab.layout.loopback else statistics.mean(map(lab.sent, lab.hosts))
    [(accuracy, step_ms, gradient_bytes)] = _SUMMARY.findall("\n".join(output))
    return _Training(float(accuracy), float(step_ms), int(gradient_bytes), sent)


def _table(trainings: dict[str, _Training]) -> Table:
    table = Table("backend", box=box.SIMPLE_HEAD)
    for heading in ("test accuracy", "step time", "bytes sent per host"):
        table.add_column(heading, justify="right")
    for name, run in trainings.items():
        sent = "not counted on loopback"
        if run.sent_per_host is not None:
            ratio = run.sent_per_host / run.gradient_bytes
            sent = f"{run.sent_per_host / 1e6:.1f} MB, {ratio:.2f}x gradients"
        table.add_row(name, f"{run.accuracy:.1f}%", f"{run.step_ms:.1f} ms", sent)
    return table
