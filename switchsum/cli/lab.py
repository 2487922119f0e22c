"""`switchsum lab`: labs that stay up between commands."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from switchsum.cli import fabric as flags
from switchsum.cli.errors import UserError
from switchsum.cli.target import attach
from switchsum.lab.errors import LabError

if TYPE_CHECKING:
    from switchsum.lab.client import Lab

lab = typer.Typer(help="Keep an emulated network up, look into it, and break it.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The lab's name.")]
Node = Annotated[str, typer.Argument(metavar="NODE", help="Such as h1, s1, server1 or controller.")]


def _find(name: str) -> "Lab":
    from switchsum.lab.client import Lab

    return Lab(name)


@lab.command()
def up(
    name: Name,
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
    """Start a lab, and leave it running."""
    from switchsum.lab.launch import start_lab

    fabric = flags.fabric_of(flags.given(locals()))
    with flags.tidy_end(), start_lab(fabric, name, keep=True) as started:
        nodes = " ".join(node.name for node in started.layout.nodes if node.kind != "wire")
    print(f"lab {name} is up: {nodes}; its logs are in {started.folder / 'logs'}")


@lab.command()
def down(name: Name) -> None:
    """End a lab and everything in it."""
    with flags.tidy_end():
        _find(name).down()


def _describe(place: "Lab") -> dict[str, Any]:
    layout, running = place.layout, place.running()
    return {
        "name": place.name,
        **layout.flags,
        "loopback": layout.loopback,
        "hosts": place.hosts,
        "switches": [node.name for node in layout.nodes if node.kind == "switch"],
        "aggregation_servers": [node.name for node in layout.nodes if node.kind == "server"],
        "down": [node.name for node in layout.nodes if node.daemon and node.name not in running],
        "logs": str(place.folder / "logs"),
    }


@lab.command()
def ls(as_json: flags.Json = False) -> None:
    """List your labs."""
    from rich.console import Console
    from rich.table import Table

    from switchsum.lab import folders

    labs = []
    with flags.tidy_end():
        for name in folders.living():
            with suppress(LabError):  # it is starting or ending
                labs.append(_describe(_find(name)))
    if as_json:
        print(json.dumps(labs, indent=2))
    elif not labs:
        print("no lab is up")
    else:
        table = Table(box=None)
        for title in ("lab", "topology", "switch", "links", "hosts", "down"):
            table.add_column(title, overflow="fold")
        for row in labs:
            links = [f"{key} {row[key]}" for key in ("rate", "loss", "delay") if row[key]]
            table.add_row(
                *(row["name"], row["topo"], row["switch"]),
                "loopback" if row["loopback"] else ", ".join(links),
                *(str(len(row["hosts"])), " ".join(row["down"])),
            )
        Console(markup=False).print(table)


@lab.command()
def cli(name: Name) -> None:
    """Open Mininet's prompt on a lab. Leaving it leaves the lab up."""
    from switchsum.lab import machine
    from switchsum.lab.layout import CONTROLLER

    with flags.tidy_end():
        place = _find(name)
        if place.layout.loopback:
            raise UserError(f"lab {name} runs on loopback, without Mininet; use `lab exec`")
        arguments = [str(place.folder), json.dumps(place.anchors())]
        attach(place, CONTROLLER, [*machine.PYTHON, "-m", "switchsum.lab.console", *arguments])


@lab.command("exec")
def execute(
    name: Name,
    node: Node,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")],
) -> None:
    """Run one command on a node."""
    with flags.tidy_end():
        attach(_find(name), node, command)


@lab.command()
def kill(name: Name, node: Node) -> None:
    """Kill a switch, a server, the controller, or a host's agent and processes."""
    with flags.tidy_end():
        _find(name).kill(node)


@lab.command()
def start(name: Name, node: Node) -> None:
    """Start a killed node again. A switch comes back empty, the controller with its state."""
    with flags.tidy_end():
        _find(name).start(node)
