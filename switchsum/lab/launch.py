"""Starts a lab, and sees to it that the lab ends with whoever started it."""

import secrets
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from switchsum.lab import channel, folders, machine, planning
from switchsum.lab.client import Lab
from switchsum.lab.errors import LabError
from switchsum.lab.fabric import Fabric

_STOP_TIMEOUT = 30.0


@contextmanager
def start_lab(
    fabric: Fabric,
    name: str | None = None,
    *,
    keep: bool = False,
    loopback: bool | None = None,
    agents: bool | Collection[str] = True,
) -> Iterator[Lab]:
    """Start a lab, and yield it once every switch is programmed. Raises `LabError`.

    The lab ends with the block, or with this process, unless `keep` is set and the block ends
    normally. `loopback` forces a lab with or without namespaces; by default it has them where it
    can, and otherwise says so on stderr. A lab for Gloo alone needs no `agents`, and a large
    one may name the hosts that do.
    """
    topology = fabric.topology()
    planning.check(fabric, topology)
    folder = folders.folder_of(name or f"tmp-{secrets.token_hex(4)}")
    prefix = [] if loopback else _isolation(fabric, required=loopback is False)
    lifeline, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with far_end:
        keeper = subprocess.Popen(
            [*prefix, *machine.PYTHON, "-m", "switchsum.lab.keeper", str(folder)],
            env=machine.environment(),
            stdin=far_end.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    kept = False
    try:
        channel.answer(lifeline)
        layout = (planning.on_mininet if prefix else planning.on_loopback)(fabric, topology, folder)
        if agents is not True:
            without = set(layout.hosts).difference(agents or ())
            nodes = [replace(n, daemon=[]) if n.name in without else n for n in layout.nodes]
            layout = replace(layout, nodes=nodes)
        layout.save(folder)
        channel.send(lifeline, {})
        channel.answer(lifeline)
        lab = Lab(folder.name)
        lab.wait_ready()
        yield lab
        if keep:
            channel.send(lifeline, {})
            kept = True
    finally:
        # Unlike closing, this also reaches the keeper when a forked child has a copy of the socket.
        with lifeline, suppress(OSError):
            lifeline.shutdown(socket.SHUT_RDWR)
        if not kept:
            with suppress(subprocess.TimeoutExpired):
                keeper.wait(_STOP_TIMEOUT)
            folders.living()


def _isolation(fabric: Fabric, required: bool) -> list[str]:
    try:
        return machine.isolation()
    except LabError as reason:
        if required or fabric.switch == "bmv2":
            raise LabError(f"this needs a Mininet lab, but {reason}") from None
        what = "with the P4 program behind a UDP socket"
        if fabric.switch == "bridge":
            what = "with no switch"
        message = f"{reason}, so this lab runs on loopback, {what} and no limit on its rate"
        print(f"switchsum: {message}", file=sys.stderr)
        return []
