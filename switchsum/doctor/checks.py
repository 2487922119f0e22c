"""All checks, in the order in which a job would run into their faults."""

from collections.abc import Iterator

from controlplane.api.client import Client, ControllerError, Endpoint
from p4src.protocol import VERSION
from switchsum import addressing, settings
from switchsum.doctor import host, servers, way
from switchsum.doctor.finding import ADDRESS_CURE, Finding


def examine(controller: str | None, via: str) -> Iterator[Finding]:
    """Raises PortsError."""
    try:
        own = addressing.alone()
    except ValueError as error:
        yield Finding("route", "failed", str(error), ADDRESS_CURE)
        return
    greeted, own = host.agent(own)
    yield greeted
    try:
        yield host.buffers(own)
    except OSError as error:
        yield Finding("route", "failed", f"cannot send from {own}: {error.strerror}", ADDRESS_CURE)
        return
    if controller is None:
        detail = "none is set, so jobs take the peer path unless their agent has --controller"
        cure = "set SWITCHSUM_CONTROLLER; a lab has one unless it has --switch bridge"
        yield Finding("controller", "failed", detail, cure)
        return
    try:
        endpoint = Endpoint.of(controller, settings.token(), settings.authority())
    except ValueError as error:
        detail, _, cure = str(error).partition("; ")
        yield Finding("credentials", "failed", detail, cure or "set it to the controller's ca.pem")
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
        detail, _, cure = str(error).partition("; ")
        cure = cure or "check the controller's address and its log"
        yield Finding(error.topic, "failed", detail, cure)
