"""`switchsum agent`."""

import logging
from typing import Annotated

import typer

from switchsum.cli.errors import UserError


def agent(
    name: Annotated[
        str | None, typer.Option(help="What messages call this host.", show_default="host name")
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(help="This host's IPv4 address for gradients.", show_default="the ranks'"),
    ] = None,
    controller: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="For jobs that do not set SWITCHSUM_CONTROLLER."),
    ] = None,
    socket: Annotated[
        str | None,
        typer.Option(help="Serve the ranks that have SWITCHSUM_AGENT set to this name."),
    ] = None,
    transient: Annotated[bool, typer.Option("--transient", hidden=True)] = False,
) -> None:
    """Run the daemon that carries this host's gradients."""
    from controlplane.api.client import Client, ControllerError, Endpoint
    from hostagent import daemon
    from switchsum import settings

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        if controller is not None:
            with Client(Endpoint(controller, settings.token(), settings.authority())) as client:
                client.ping(timeout=3.0)
        daemon.serve(daemon.Options(name, address, socket, controller, transient))
    except (daemon.AgentError, ControllerError, ValueError) as error:
        raise UserError(str(error)) from None
