"""`switchsum top`."""

import contextlib
import json
import sys
import time
from typing import Annotated

import typer

from switchsum.cli.fabric import Json
from switchsum.cli.target import Address, LabName, Target

_SECONDS = 1.0


def top(
    lab: LabName = None,
    controller: Address = None,
    once: Annotated[bool, typer.Option("--once", help="Print one view, and exit.")] = False,
    as_json: Json = False,
) -> None:
    """Watch jobs, switches and scheduling decisions, until Ctrl-C."""
    from rich.console import Console
    from rich.live import Live

    from controlplane.api.client import ControllerError
    from switchsum.cli import dashboard

    console = Console(markup=False, highlight=False, emoji=False)
    with Target(lab, controller).connect() as client:
        facts = dashboard.facts(client.status())
        if as_json:
            print(json.dumps(facts, indent=2))
        elif once or not sys.stdout.isatty():
            console.print(dashboard.picture(facts))
        else:
            live = Live(console=console, screen=True, auto_refresh=False)
            with live, contextlib.suppress(KeyboardInterrupt):
                trouble = ""
                while True:
                    live.update(dashboard.picture(facts, trouble), refresh=True)
                    time.sleep(_SECONDS)
                    try:
                        facts, trouble = dashboard.facts(client.status()), ""
                    except ControllerError as error:
                        trouble = f"This is out of date: {error}"
