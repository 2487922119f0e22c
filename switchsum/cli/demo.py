"""`switchsum demo`: one training script, over Gloo and through the switch."""

from importlib.util import find_spec
from typing import Annotated

import typer

from switchsum.cli import fabric as flags
from switchsum.cli.errors import UserError, require_torch


def demo(epochs: Annotated[int, typer.Option(min=1, hidden=True)] = 12) -> None:
    """Train a classifier on four hosts, over Gloo, through a P4 switch, and by gossip."""
    require_torch("demo")
    if not find_spec("sklearn"):
        raise UserError("the demo needs scikit-learn; run `pip install 'switchsum[demo]'`")
    from switchsum.demo.show import show

    with flags.tidy_end():
        show(epochs)
