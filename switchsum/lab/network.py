"""Turns a layout into Mininet nodes and links. Runs inside the lab's namespaces only."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mininet.link import Link
from mininet.net import Mininet
from mininet.node import Host, Switch

from switchsum.lab import scripts
from switchsum.lab.errors import LabError
from switchsum.lab.layout import CONTROLLER, Layout


def _empty_network() -> Any:
    Mininet.inited = True  # or else it tries to raise the machine's sysctls
    return Mininet(controller=None)


class _Shell(Host):  # type: ignore[misc]
    """A node whose shell starts through `launcher`, which makes or enters its namespaces."""

    def _popen(self, cmd: list[str], **params: Any) -> Any:
        launcher = [] if self.shell else self.params["launcher"]
        return super()._popen([*launcher, *cmd], env=self.params.get("env"), **params)


class _SwitchShell(_Shell, Switch):  # type: ignore[misc]
    controlIntf = None


class _ExistingLink(Link):  # type: ignore[misc]
    @classmethod
    def makeIntfPair(cls, *args: Any, **kwargs: Any) -> None:
        """The interfaces are there already."""


def build(layout: Layout, folder: Path) -> dict[str, Any]:
    """Make and configure the network, and return Mininet's nodes by name.

    The controller's node is the calling process's own namespace, and is not among them.
    """
    net = _empty_network()
    for node in layout.nodes:
        if node.name != CONTROLLER:
            shell = _add(net, layout, node.name, inNamespace=True, launcher=["unshare", "--uts"])
            shell.cmd(f"hostname {node.name}; {scripts.NO_IPV6}")
    _connect(net, layout, Link)
    names = folder / "hosts"
    names.write_text(scripts.hosts_file(layout), "utf-8")
    anchors = {name: shell.pid for name, shell in net.items()}
    own = [f"hostname {CONTROLLER}", scripts.NO_IPV6]
    _wait({CONTROLLER: _start([], own)})
    configure(layout, anchors, names)
    return dict(net.items())


def configure(layout: Layout, anchors: Mapping[str, int], names: Path | None = None) -> None:
    """Lay the management network and run the nodes' set-up. `names` becomes their /etc/hosts."""

    def run(commands: Mapping[str, list[str]]) -> None:
        _wait({name: _start(scripts.enter(anchors.get(name)), commands[name]) for name in commands})

    extra = [scripts.use_hosts_file(names)] if names else []
    run({CONTROLLER: scripts.management_hub(layout, anchors)})
    run({node.name: node.setup + extra for node in layout.nodes})
    run({node.name: [scripts.AWAIT_CARRIERS] for node in layout.nodes})


def attach(layout: Layout, anchors: Mapping[str, int], environments: Mapping[str, Any]) -> Any:
    """A Mininet object for a network that `build` made, with new shells in its namespaces."""
    net = _empty_network()
    for name, anchor in anchors.items():
        launcher = scripts.enter(anchor, Path.cwd())
        _add(net, layout, name, inNamespace=False, launcher=launcher, env=environments[name])
    _connect(net, layout, _ExistingLink)
    for name in layout.hosts:
        net[name].defaultIntf().updateIP()
    return net


def _add(net: Any, layout: Layout, name: str, **params: Any) -> Any:
    if layout.node(name).kind in ("host", "server"):
        return net.addHost(name, cls=_Shell, **params)
    return net.addSwitch(name, cls=_SwitchShell, dpid=f"{len(net.switches) + 1:x}", **params)


def _connect(net: Any, layout: Layout, kind: type) -> None:
    for a, b in layout.cables:
        net.addLink(
            *(a.node, b.node, a.port, b.port, kind),
            intfName1=a.interface,
            intfName2=b.interface,
            addr1=a.mac,
            addr2=b.mac,
        )


def _start(prefix: list[str], commands: list[str]) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [*prefix, "sh", "-ec", "\n".join(commands)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )


def _wait(shells: Mapping[str, subprocess.Popen[str]]) -> None:
    for name, shell in shells.items():
        complaint = " ".join(shell.communicate()[1].split())
        if shell.returncode:
            raise LabError(f"cannot set up {name}'s network: {complaint}")
