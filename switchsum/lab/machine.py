"""What this machine offers a lab, and the environment that a lab's processes get."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec

from switchsum.lab.errors import LabError

BMV2 = "simple_switch_grpc"
PYTHON = [sys.executable, "-P"]
"""This environment's interpreter, without the working directory on its import path."""

_PACKAGE_OF = {
    "unshare": "util-linux",
    "nsenter": "util-linux",
    "mnexec": "mininet",
    "ifconfig": "net-tools",
    "ip": "iproute2",
    "tc": "iproute2",
    "ethtool": "ethtool",
}
_NAMESPACES = ["--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child=SIGTERM"]
_SET_BY_THE_LAB = {f"SWITCHSUM_{name}" for name in ("CONTROLLER", "JOB", "TOKEN", "CA", "AGENT")}


def search_path() -> str:
    """PATH with this environment's `python` first, and with the folders that hold `ip` and `tc`."""
    inherited = os.environ.get("PATH", os.defpath)
    return os.pathsep.join([os.path.dirname(sys.executable), inherited, "/usr/sbin", "/sbin"])


def environment() -> dict[str, str]:
    """The caller's environment, without what would point a process at another lab."""
    kept = {name: value for name, value in os.environ.items() if name not in _SET_BY_THE_LAB}
    return kept | {"PATH": search_path()}


def require(program: str, cure: str, path: str | None = None) -> None:
    """Raise a `LabError` unless the program can be run."""
    if not shutil.which(program, path=path or search_path()):
        raise LabError(f"cannot find a program {program!r} to run; {cure}")


def require_command(command: Sequence[str], path: str | None = None) -> None:
    """Raise a `LabError` unless a user's command names a program that can be run."""
    if not command:
        raise LabError("there is no command to run; give one after `--`")
    require(str(command[0]), "check its name, PATH and permissions", path)


def free_ports(*kinds: socket.SocketKind) -> list[int]:
    """Distinct loopback ports that are free at this moment, one for each kind of socket."""
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.socket(type=kind)) for kind in kinds]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


def isolation() -> list[str]:
    """The command prefix that gives a keeper its namespaces. Raises a `LabError` that says why not.

    The probe does what Mininet will do, in namespaces that vanish with it.
    """
    if os.environ.get("SWITCHSUM_LOOPBACK", "") not in ("", "0"):
        raise LabError("SWITCHSUM_LOOPBACK is set")
    if not (find_spec("mininet") and find_spec("mininet.net")):
        raise LabError("Mininet is not installed (pip install 'switchsum[demo]')")
    for program, package in _PACKAGE_OF.items():
        if not shutil.which(program, path=search_path()):
            raise LabError(f"{program} is not installed (apt-get install {package})")
    as_root, as_user = ["unshare", *_NAMESPACES], ["unshare", "--map-root-user", *_NAMESPACES]
    for prefix in [as_root, as_user] if os.geteuid() == 0 else [as_user]:
        probe = subprocess.run(
            [*prefix, "mnexec", "-n", "ip", "link", "add", "type", "veth"],
            env=environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if probe.returncode == 0:
            return prefix
    raise LabError(f"cannot make network namespaces ({' '.join(probe.stderr.split())})")
