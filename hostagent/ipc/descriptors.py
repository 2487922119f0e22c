"""This process's limit on open files, which a few hundred process groups reach by default."""

from __future__ import annotations

import contextlib
import os
import resource

_OWN = "/proc/self/fd"


def free() -> int:
    """How many more it may open."""
    try:
        used = os.stat(_OWN).st_size or len(os.listdir(_OWN))  # the size counts from Linux 6.2 on
    except FileNotFoundError:
        used = 0
    except OSError:  # listing takes one
        return 0
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - used


def lift_limit() -> None:
    """Raise the soft limit to the hard one."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # a sandbox may forbid it
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
