"""A lab as plain data: its nodes, cables and daemons. The keeper needs to know nothing else."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Self

from switchsum.lab.errors import LabError

CONTROLLER = "controller"
"""The node at the centre of the management network."""


@dataclass(frozen=True)
class Node:
    """A host, a switch, an aggregation server, a wire or the controller."""

    name: str
    kind: Literal["host", "switch", "server", "wire", "controller"]
    address: str = ""
    """A host's or a server's address on the fabric."""
    interface: str = ""
    """The interface that has that address."""
    management: str = ""
    """The address on the management network. Wires have none."""
    setup: list[str] = field(default_factory=list)
    """Shell commands that configure the node once its cables are in."""
    daemon: list[str] = field(default_factory=list)
    """The command line of the node's daemon, if it has one."""
    silent_port: int = 0
    """For a daemon that prints no "ready" line, the TCP port whose opening says so."""
    environment: dict[str, str] = field(default_factory=dict)
    """What every process on the node gets."""
    recorder: list[str] = field(default_factory=list)
    """A command that runs from before the daemons start until the lab ends."""


@dataclass(frozen=True)
class End:
    """One end of a cable."""

    node: str
    port: int
    mac: str

    @property
    def interface(self) -> str:
        """Mininet's name for the port, cut to the kernel's 15 characters."""
        suffix = f"-eth{self.port}"
        return self.node[: 15 - len(suffix)] + suffix


@dataclass(frozen=True)
class Layout:
    """Everything that a lab consists of."""

    nodes: list[Node]
    cables: list[tuple[End, End]]
    controller: str | None
    """Where the controller listens. A lab of bridges has none."""
    loopback: bool
    """Whether all nodes share the machine's network, for want of namespaces."""
    flags: dict[str, str | float | None]
    """The FABRIC flags that the lab was made from."""

    @property
    def hosts(self) -> list[str]:
        """The hosts' names, in the topology's order."""
        return [node.name for node in self.nodes if node.kind == "host"]

    def node(self, name: str) -> Node:
        """Find a node, or raise a `LabError` that lists them."""
        for node in self.nodes:
            if node.name == name:
                return node
        names = ", ".join(node.name for node in self.nodes)
        raise LabError(f"the lab has no node {name!r}; it has {names}")

    def save(self, folder: Path) -> None:
        """Write the layout into a lab's folder, where it appears whole or not at all."""
        draft = folder / "layout.draft"
        draft.write_text(json.dumps(asdict(self), indent=1))
        draft.rename(folder / "layout.json")

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote."""
        fields = json.loads((folder / "layout.json").read_text())
        fields["nodes"] = [Node(**node) for node in fields["nodes"]]
        fields["cables"] = [(End(**a), End(**b)) for a, b in fields["cables"]]
        return cls(**fields)
