"""The switches that the packet suite runs on. All it needs of one is a `Target`."""

import contextlib
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import pytest

from p4src.pipeline import Pipeline, PipelineError, builtin, load
from tests.support.namespace import Namespace

PORTS = (0, 1, 2, 3)
ETH_P_ALL = 3
_SOL_PACKET, _ADD_MEMBERSHIP, _IGNORE_OUTGOING, _PROMISCUOUS = 263, 1, 23, 1
_GRPC_PORT = 9559  # inside the namespace


class Unavailable(Exception):
    """This machine cannot run the target. The message says what it lacks."""


@dataclass(frozen=True)
class Target:
    """A running switch."""

    p4runtime: str
    device_id: int
    pipeline: Pipeline
    "What to push to it."
    wires: Mapping[int, socket.socket]
    "For four of its ports, the far end of the cable: see `open_wire`."
    namespace: Namespace | None = None


def open_wire(interface: str) -> socket.socket:
    """A socket that sends and receives whole frames on `interface`."""
    wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    wire.bind((interface, ETH_P_ALL))
    # A real network card would drop frames for the suite's made-up MACs.
    request = struct.pack("iHH8x", socket.if_nametoindex(interface), _PROMISCUOUS, 0)
    wire.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, request)
    wire.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, 1)
    return wire


def native(pipeline: Pipeline) -> contextlib.AbstractContextManager[Target]:
    command = [sys.executable, "-m", "switchsum", "switch"]
    command += ["--p4runtime", f"127.0.0.1:{_GRPC_PORT}", "--device-id", "1"]
    for port in PORTS:
        command += ["--port", f"{port}=switch{port}"]
    return _in_namespace(command, pipeline)


def bmv2(pipeline: Pipeline) -> contextlib.AbstractContextManager[Target]:
    if shutil.which("simple_switch_grpc") is None:
        raise Unavailable("needs BMv2's simple_switch_grpc")
    command = ["simple_switch_grpc", "--no-p4", "--device-id", "1"]
    for port in PORTS:
        command += ["-i", f"{port}@switch{port}"]
    command += ["--", "--grpc-server-addr", f"127.0.0.1:{_GRPC_PORT}"]
    return _in_namespace(command, pipeline)


@contextlib.contextmanager
def yours(options) -> Iterator[Target]:
    """The switch that pytest's options name; see tests/conftest.py."""
    cables = dict(cable.partition("=")[::2] for cable in options.cable)
    if len(cables) != len(PORTS) or not all(map(str.isdecimal, cables)):
        pytest.exit(f"give --cable PORT=INTERFACE for {len(PORTS)} ports of the switch", 4)
    with contextlib.ExitStack() as stack:
        try:
            build = load(options.pipeline) if options.pipeline else builtin()
            wires = {int(port): stack.enter_context(open_wire(end)) for port, end in cables.items()}
        except PipelineError as error:
            pytest.exit(str(error), 4)
        except OSError as error:
            names = ", ".join(cables.values())
            pytest.exit(f"cannot open all of {names} (it takes root): {error.strerror}", 4)
        yield Target(options.p4runtime, options.device_id, build, wires)


TARGETS: dict[str, Callable[[Pipeline], contextlib.AbstractContextManager[Target]]] = {
    "native": native,
    "bmv2": bmv2,
}


@contextlib.contextmanager
def _in_namespace(command: list[str], pipeline: Pipeline) -> Iterator[Target]:
    if shutil.which("ip") is None:
        raise Unavailable("needs iproute2's ip")
    with contextlib.ExitStack() as stack:
        try:
            namespace = stack.enter_context(contextlib.closing(Namespace()))
        except PermissionError as error:
            raise Unavailable("needs root, for a network namespace") from error
        wires = {}
        for port in PORTS:
            namespace.cable(f"switch{port}", f"tester{port}")
            wires[port] = stack.enter_context(namespace.call(open_wire, f"tester{port}"))
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        switch = namespace.call(subprocess.Popen, command, stdout=log, stderr=log)
        stack.callback(switch.wait)
        stack.callback(switch.kill)
        if not _comes_up(namespace, switch):
            log.seek(0)
            raise RuntimeError(f"`{' '.join(command)}` did not start:\n{log.read()}")
        yield Target(
            stack.enter_context(namespace.expose(_GRPC_PORT)), 1, pipeline, wires, namespace
        )


def _comes_up(namespace: Namespace, switch: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + 60
    while switch.poll() is None and time.monotonic() < deadline:
        try:
            namespace.connect(_GRPC_PORT).close()
        except ConnectionRefusedError:
            time.sleep(0.05)
        else:
            return True
    return False
