"""All checks, in the order in which a job would run into their faults."""

from collections.abc import Iterator

from controlplane.api.client import Client, ControllerError, Endpoint
from p4src.protocol import VERSION
from switchsum import settings
from switchsum.doctor import host, way
from switchsum.doctor.finding import Finding

_ADDRESS_CURE = "set SWITCHSUM_ADDRESS to this host's IPv4 address on the fabric"


def examine(controller: str | None, switch: str) -> Iterator[Finding]:
    try:
        own = settings.address()
    except ValueError as error:
        yield Finding("route", "failed", str(error), _ADDRESS_CURE)
        return
    greeted, own = host.agent(own)
    yield greeted
    if (interface := host.interface_of(own)) is None:
        yield Finding("route", "failed", f"no interface here has {own}", _ADDRESS_CURE)
        return
    yield host.buffers(own)
    if controller is None:
        cure = "set SWITCHSUM_CONTROLLER, or give --controller or --lab"
        yield Finding("controller", "failed", "none is set, so jobs take the peer path", cure)
        return
    try:
        authority = settings.authority()
        with Client(Endpoint(controller, settings.token(), authority)) as client:
            client.ping(timeout=3.0)
            yield Finding("controller", "ok", f"{controller} answers")
            yield Finding("versions", "ok", f"it speaks protocol {VERSION} too")
            client.status()
            yield Finding("credentials", "ok", "TLS and a token" if authority else "it needs none")
            yield from way.check(client, settings.job() or "", own, interface, switch)
    except ValueError as error:
        yield Finding("credentials", "failed", str(error), "set it to the controller's ca.pem")
    except ControllerError as error:
        detail, _, cure = str(error).partition("; ")
        cure = cure or "check the controller's address and its log"
        yield Finding(error.topic, "failed", detail, cure)
