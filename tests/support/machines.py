"""Machines as people set them up, without the lab's code: bare namespaces on bridges.

machines.wire("eth0", {"h1": "10.9.0.11/24", "h2": "10.9.0.12/24"})
launcher.start_at(machines.places(["h1", "h2"], MASTER_ADDR="10.9.0.11"), 1000, 3).outcome()
"""

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

_UNSHARE = ["unshare", "--net", "--uts", "--mount"]
_CAN = not subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode
needs_machines = pytest.mark.skipif(not _CAN, reason="needs the right to make namespaces")


class Started(subprocess.Popen):
    """A process on a machine. Both of its streams go to one file."""

    def __init__(self, command, log, env):
        self._log = log
        with open(log, "w") as file:
            super().__init__(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=env,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def end(self):
        if self.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


class Machines(contextlib.ExitStack):
    """Each has its own network, host name, mounts and state folder, from its first mention."""

    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._pids, self._bridges = {}, set()

    def pid(self, name):
        if name not in self._pids:
            # It ends with the pipe, also if the tests are killed.
            script = f"hostname {name}; ip link set lo up; echo; read _"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = self.enter_context(subprocess.Popen([*_UNSHARE, "sh", "-ec", script], **pipes))
            assert holder.stdout.readline()
            self._pids[name] = holder.pid
        return self._pids[name]

    def shell(self, name, script):
        done = subprocess.run(self._on(name, "sh", "-ec", script), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, name, *command, **env):
        log = Path(tempfile.mkdtemp(dir=self.folder), "log")
        env = os.environ | {"XDG_STATE_HOME": str(self.folder / name)} | env
        self.callback((process := Started(self._on(name, *command), log, env)).end)
        return process

    def wire(self, card, addresses, rate=None):
        """Plug these machines' `card` into the bridge of that name. An address has its prefix."""
        if card not in self._bridges:
            self._bridges.add(card)
            self.shell("hub", f"ip link add br-{card} up type bridge mcast_snooping 0")
        for name, address in addresses.items():
            peer = f"type veth peer name {card} netns {self.pid(name)}"
            self.shell("hub", f"ip link add {name}-{card} up master br-{card} {peer}")
            at_once = "nodad" if ":" in address else ""
            self.shell(name, f"ip addr add {address} dev {card} {at_once}; ip link set {card} up")
            if rate:
                shaper = f"root tbf rate {rate} burst 128k latency 100ms"
                self.shell(name, f"tc qdisc add dev {card} {shaper}")

    def name(self, machine, lines):
        """Give it an /etc/hosts of its own."""
        (path := self.folder / f"hosts-{machine}").write_text(f"127.0.0.1 localhost\n{lines}\n")
        self.shell(machine, f"mount --bind {path} /etc/hosts")

    def places(self, names, **env):
        """For `Launcher.start_at`."""
        return [(self.pid(name), env) for name in names]

    def _on(self, name, *command):
        kinds = ["--net", "--uts", "--mount", f"--wd={os.getcwd()}"]
        return ["nsenter", f"--target={self.pid(name)}", *kinds, *map(str, command)]
