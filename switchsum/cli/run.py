"""`switchsum run`: a command on each host of a lab, as torchrun would start it."""

import os
import sys
import threading
from contextlib import ExitStack
from typing import Annotated

import typer

from switchsum.cli import fabric as flags
from switchsum.cli.errors import UserError
from switchsum.cli.output import OutputError


class _Relay:
    """Output that cannot be written is no reason to end the job."""

    def __init__(self) -> None:
        self._writing = threading.Lock()
        self.loss: OutputError | None = None  # unless its reader has had enough, as `head` does

    def __call__(self, stream: int, lines: bytes) -> None:
        with self._writing:
            try:
                while lines:
                    lines = lines[os.write(stream, lines) :]
            except OSError as error:
                if stream == 1 and not isinstance(error, BrokenPipeError):
                    self.loss = OutputError(error)


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")],
    lab: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use this running lab, not a throwaway one.")
    ] = None,
    hosts: Annotated[
        str | None, typer.Option(metavar="h1,h2", help="The hosts, in rank order. Default: all.")
    ] = None,
    job: Annotated[
        str | None, typer.Option(metavar="NAME", help="The job's name. Default: after the script.")
    ] = None,
    nproc_per_host: Annotated[
        int, typer.Option(metavar="K", min=1, max=1024, help="Ranks on each host.")
    ] = 1,
    topo: flags.Topo = None,
    switch: flags.Switch = None,
    servers: flags.Servers = None,
    slots: flags.Slots = None,
    pipeline: flags.Pipeline = None,
    rate: flags.Rate = None,
    loss: flags.Loss = None,
    delay: flags.Delay = None,
    seed: flags.Seed = None,
    pcap: flags.Pcap = None,
    policy: flags.Policy = None,
    interval: flags.Interval = None,
    saturation: flags.Saturation = None,
    limit_cpu: flags.LimitCpu = None,
) -> None:
    """Run a command on each host of a lab, with torchrun's variables set."""
    from switchsum.lab import machine
    from switchsum.lab.client import Lab

    chosen = flags.given(locals())
    if lab is not None and chosen:
        flag = next(iter(chosen)).replace("_", "-")
        raise UserError(f"--{flag} cannot change a running lab; give it to `lab up`")
    names = None if hosts is None else hosts.replace(",", " ").split()
    relay = _Relay()
    with flags.tidy_end(), ExitStack() as stack:
        machine.require_command(command)
        if lab is None:
            from switchsum.lab.launch import start_lab

            place = stack.enter_context(start_lab(flags.fabric_of(chosen)))
        else:
            place = Lab(lab)
        done = place.run(command, hosts=names, nproc_per_host=nproc_per_host, job=job, relay=relay)
    if done.failed is not None:
        print(f"switchsum: {done.failure()}", file=sys.stderr)
        raise typer.Exit(done.ranks[done.failed].exit_code)
    if relay.loss is not None:
        raise relay.loss
