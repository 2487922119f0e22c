"""The name of a job that was given none: what its owner knows it by, and a random suffix.

The suffix keeps two runs of one script apart, and with them their agents and leases.
"""

from __future__ import annotations

import re
import secrets
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import PurePath

from switchsum import settings

_MAX_STEM = 24  # characters, so that tables stay narrow
_LAUNCHERS = "torch.distributed.run", "torch.distributed.launch"


def for_this_process() -> str:
    """Such as "train-3fa2c1", or under Slurm "slurm-4711-3fa2c1"."""
    if slurm_job := settings.slurm_step()[0]:
        return _name(f"slurm-{slurm_job}")
    # Unlike sys.argv, this survives a script that rewrites its arguments. `python -c` has none.
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return _name(_stem(script) if script and script != "<stdin>" else "")


def for_command(command: Sequence[str]) -> str:
    """After the first script or module in a command line."""
    for before, word in zip(["", *command], command, strict=False):
        if word == "-c":
            break
        if before == "-m" and word not in _LAUNCHERS:
            return _name(word.removesuffix(".__main__").rpartition(".")[2])
        if word.endswith((".py", ".sh")) and not word.startswith("-"):
            return _name(_stem(word))
    return _name("")


def _stem(script: str) -> str:
    path = PurePath(script)
    return path.parent.name if path.stem == "__main__" else path.stem


def _name(stem: str) -> str:
    """It is ASCII, and needs no quotes in a shell."""
    plain = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    short = re.sub(r"[^\w.-]+", "_", plain).lstrip("_.-")[:_MAX_STEM].rstrip("_.-")
    return f"{short or 'job'}-{secrets.token_hex(3)}"
