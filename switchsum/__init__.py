"""In-network gradient aggregation for stock PyTorch.

Importing this package makes "switchsum" a backend of torch.distributed. It does not import torch.
"""

from typing import Any, SupportsFloat

from switchsum import _imports, _reports, _stats

__all__ = ["report", "stats"]


def report(loss: SupportsFloat) -> None:
    """Tell the scheduler this step's loss: a number, or a tensor with one element.

    It never waits, for the agent or for a GPU. Without a process group, an agent or a controller
    the loss is dropped. Any other argument raises TypeError or ValueError.
    """
    _reports.report(loss)


def stats() -> dict[str, Any]:
    """What this process's groups have done so far.

    path         "switch" or "peer", for the oldest group that is alive; None before there is one
    bytes        sent by this host's agent for these groups, by path
    retransmits  packets that it sent again
    """
    return _stats.snapshot()


def _register() -> None:
    from switchsum.backend import register

    register()


_imports.after_import("torch", _register)
