"""Drains of real servers, on clones that share a host name, a machine id and a home folder."""

import json

import pytest

from controlplane.api.credentials import operator_token
from tests.support.machines import needs_machines
from tests.support.spares import SWITCHSUM, said, stop

pytestmark = [needs_machines, pytest.mark.slow]


def test_a_drain_follows_its_machine(machines):
    machines.wire("eth0", {"first": "10.9.0.1/24", "a": "10.9.0.2/24", "b": "10.9.0.3/24"})
    for clone in "ab":
        machines.shell(clone, "hostname vm")
    home = {"XDG_STATE_HOME": str(machines.folder)}

    def serve(machine, cores, *flags):
        process = machines.start(machine, *SWITCHSUM, "serve", "--cores", cores, *flags, **home)
        said(process, "ready")
        return process

    def ctl(*words):
        process = machines.start("first", *SWITCHSUM, "ctl", *words, **operator)
        assert process.wait(60) == 0, process.output
        return process.output

    first = serve("first", 1)
    join = "--join", said(first, r"--join (\S+)")[1]
    operator = {
        "SWITCHSUM_CONTROLLER": said(first, r"CONTROLLER=(\S+)")[1],
        "SWITCHSUM_TOKEN": operator_token(machines.folder / "switchsum/serve/credentials"),
    }
    a, b = serve("a", 1, *join), serve("b", 1, *join)
    stop(a)
    assert "but down" in ctl("drain", "vm")
    ctl("drain", "first")
    stop(b)
    stop(first)

    for machine, address in ("a", "10.9.0.3/24"), ("b", "10.9.0.2/24"):
        machines.shell(machine, f"ip addr flush dev eth0; ip addr add {address} dev eth0")
    machines.shell("first", "ip neigh flush all")
    serve("first", 2)
    serve("b", 1, *join)
    serve("a", 2, *join)
    drained = {row["switch"]: row["drained"] for row in json.loads(ctl("switches", "--json"))}
    assert drained == {"first/1": 1, "first/2": 1, "10.9.0.2": 0, "vm/1": 1, "vm/2": 1}
