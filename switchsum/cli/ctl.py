"""`switchsum ctl`: what the controller has decided and why, and the operator's levers."""

import json
from typing import Annotated

import typer

from controlplane.api import limits
from switchsum.cli.errors import UserError
from switchsum.cli.fabric import Json
from switchsum.cli.target import Address, LabName, Target

ctl = typer.Typer(help="Ask the controller who has what and why, and steer it.")

Switch = Annotated[str, typer.Argument(metavar="SWITCH", help="Its name in the topology.")]

_TABLES = {
    "jobs": "List the jobs, and why each has what it has.",
    "switches": "List the switches, with their free slots.",
    "leases": "List the leases on every switch.",
    "events": "List what happened lately, and each decision's cause.",
}


@ctl.callback()
def _options(lab: LabName = None, controller: Address = None, as_json: Json = False) -> None:
    """Accept the commands' options before the command too."""


def _target(context: typer.Context, lab: str | None, controller: str | None) -> Target:
    before = context.parent.params if context.parent else {}
    return Target(
        before.get("lab") if lab is None else lab,
        before.get("controller") if controller is None else controller,
    )


def _checked(what: str, name: str) -> str:
    if not 0 < len(name) <= limits.MAX_NAME or not name.isprintable():
        raise UserError(f"a {what}'s name must be 1 to {limits.MAX_NAME} printable characters")
    return name


def _table(
    context: typer.Context, lab: LabName = None, controller: Address = None, as_json: Json = False
) -> None:
    with _target(context, lab, controller).connect() as client:
        status = client.status()
    from switchsum.cli.views import VIEWS

    view = VIEWS[str(context.info_name)]
    if as_json or (context.parent and context.parent.params["as_json"]):
        print(json.dumps(view.rows(status), indent=2))
    else:
        view.show(view.rows(status))


for _name, _help in _TABLES.items():
    ctl.command(_name, help=_help)(_table)


@ctl.command()
def drain(
    context: typer.Context, switch: Switch, lab: LabName = None, controller: Address = None
) -> None:
    """Move all leases off a switch, and give it no more. It still forwards."""
    with _target(context, lab, controller).connect() as client:
        confirmed = client.drain(_checked("switch", switch))
    outcome = "and holds no lease" if confirmed else "but down; it is cleared when it returns"
    print(f"switch {switch} is drained, {outcome}")


@ctl.command()
def undrain(
    context: typer.Context, switch: Switch, lab: LabName = None, controller: Address = None
) -> None:
    """Let a switch take leases again."""
    with _target(context, lab, controller).connect() as client:
        client.undrain(_checked("switch", switch))
    print(f"switch {switch} is not drained any more")


# A negative N is a wrong priority, not an unknown option.
@ctl.command(context_settings={"ignore_unknown_options": True})
def priority(
    context: typer.Context,
    job: Annotated[str, typer.Argument(metavar="JOB", help="It need not have arrived.")],
    number: Annotated[
        str, typer.Argument(metavar="N", help=f"From 1, the default, to {limits.MAX_PRIORITY}.")
    ],
    lab: LabName = None,
    controller: Address = None,
) -> None:
    """Set a job's priority. A higher one gets more slots, and gets them first."""
    try:
        value = int(number)
    except ValueError:
        value = 0
    if not limits.DEFAULT_PRIORITY <= value <= limits.MAX_PRIORITY:
        raise UserError(f"{limits.PRIORITY_RULE}, not {number[:32]!r}")
    with _target(context, lab, controller).connect() as client:
        present = client.set_priority(_checked("job", job), value)
    print(f"job {job} has priority {value}" + ("" if present else "; it has not arrived yet"))
