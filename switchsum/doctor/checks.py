"""All checks, in the order in which a job would run into their faults."""

from collections.abc import Iterator

from controlplane.api.address import split_address
from controlplane.api.client import Client, ControllerError, Endpoint
from p4src.protocol import VERSION
from switchsum import settings
from switchsum.doctor import host, servers, way
from switchsum.doctor.finding import ADDRESS_CURE, Finding


def examine(controller: str | None, via: str) -> Iterator[Finding]:
    """Raises PortsError."""
    try:
        about_address, own = host.job_address(_host_of(controller))
    except ValueError as error:
        yield Finding.of_error("address", error, ADDRESS_CURE)
        return
    greeted, own = host.agent(own)
    try:
        buffers = host.buffers(own)
    except OSError as error:
        detail = f"cannot send from {own}: {error.strerror}"
        yield Finding("address", "failed", detail, ADDRESS_CURE)
        return
    yield from (*about_address, greeted)
    if controller is None:
        detail = "none is set, so the hosts sum among themselves unless an agent has --controller"
        yield Finding("controller", "ok", detail)
        return
    yield buffers  # only packets for switches and servers need them
    try:
        authority = settings.authority()
    except ValueError as error:
        yield Finding.of_error("credentials", error, "set it to the controller's ca.pem")
        return
    try:
        endpoint = Endpoint.of(controller, settings.token(), authority)
    except ValueError as error:
        yield Finding.of_error("controller", error, "set SWITCHSUM_CONTROLLER to one of those")
        return
    try:
        with Client(endpoint) as client:
            client.ping(timeout=3.0)
            yield Finding("controller", "ok", f"{endpoint.address} answers")
            yield Finding("versions", "ok", f"it speaks protocol {VERSION} too")
            # A job without a name makes one up, and a token for one job is not good for that.
            job = settings.job() or "(SWITCHSUM_JOB is unset)"
            findings = way.check(client, job, own, via)
            first = next(findings)
            yield Finding(
                "credentials", "ok", "TLS and a token" if endpoint.ca else "it needs none"
            )
            yield first
            yield from findings
            if not via:
                yield from servers.check(client, job, own)
    except ControllerError as error:
        yield Finding.of_error(error.topic, error, "check the controller's address and its log")


def _host_of(controller: str | None) -> str | None:
    """None also for one that is malformed, which a later check reports."""
    try:
        return split_address(Endpoint.of(controller).address)[0] if controller else None
    except ValueError:
        return None
