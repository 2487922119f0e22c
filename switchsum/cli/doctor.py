"""`switchsum doctor`."""

import json
import os
from typing import Annotated, Any

import typer

from switchsum.cli import fabric as flags
from switchsum.cli.errors import UserError
from switchsum.cli.target import Address, LabName

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


def _in_lab(name: str, hosts: str | None, via: str) -> list[dict[str, Any]]:
    from switchsum.lab import machine
    from switchsum.lab.client import Lab

    rows = []
    with flags.tidy_end():
        lab = Lab(name)
        command = [*machine.PYTHON, "-m", "switchsum", "doctor", "--json", f"--via={via}"]
        for host in hosts.replace(",", " ").split() if hosts else lab.hosts:
            process = lab.execute(host, command)
            process.wait()
            if not process.stdout:
                raise UserError(f"the doctor failed on {host}: {process}")
            rows += [row | {"host": host} for row in json.loads(process.stdout)]
    return rows


def _here(controller: str | None, via: str) -> list[dict[str, Any]]:
    from switchsum import settings
    from switchsum.doctor.checks import examine

    findings = examine(controller or settings.controller(), via)
    return [{"host": os.uname().nodename, **finding._asdict()} for finding in findings]


def doctor(
    lab: LabName = None,
    controller: Address = None,
    hosts: Annotated[
        str | None, typer.Option(metavar="h1,h2", help="A lab's hosts to check. Default: all.")
    ] = None,
    via: Annotated[
        str, typer.Option(metavar="SWITCH", help="Send the probes there. Default: the nearest.")
    ] = "",
    as_json: flags.Json = False,
) -> None:
    """Check a host and its way to a switch, with real packets, and name each fault's cure."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    if lab is not None and controller is not None:
        raise UserError("give either --lab or --controller, not both")
    if lab is None and hosts is not None:
        raise UserError("--hosts is for a lab; elsewhere, run the doctor on each host")
    rows = _here(controller, via) if lab is None else _in_lab(lab, hosts, via)
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        table = Table.grid(padding=(0, 2))
        for row in rows:
            verdict = Text(row["verdict"], _COLOURS[row["verdict"]])
            detail = row["detail"] + (f"\ncure: {row['cure']}" if row["cure"] else "")
            table.add_row(row["host"], row["check"], verdict, detail)
        Console(markup=False, highlight=False, emoji=False).print(table)
    raise typer.Exit(any(row["verdict"] == "failed" for row in rows))
