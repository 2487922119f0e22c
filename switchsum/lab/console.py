"""Mininet's prompt, run inside a lab: `python -m switchsum.lab.console FOLDER ANCHORS`."""

import json
import os
import sys
from pathlib import Path

from mininet.cli import CLI
from mininet.log import setLogLevel

from switchsum.lab import network
from switchsum.lab.layout import Layout


def main() -> None:
    """Read commands until `exit` or the end of the input. The lab stays up."""
    layout = Layout.load(Path(sys.argv[1]))
    environments = {node.name: {**os.environ, **node.environment} for node in layout.nodes}
    setLogLevel("output")
    CLI.readlineInited = True  # or else Mininet keeps a history file in the user's home
    if sys.stdin.isatty():
        import readline  # noqa: F401
    CLI(network.attach(layout, json.loads(sys.argv[2]), environments))


if __name__ == "__main__":
    main()
