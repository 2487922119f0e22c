"""Finds the memory limit of this process's container, or of its job under a scheduler."""

from __future__ import annotations

import contextlib
from pathlib import Path

_MEMBERSHIP, _MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controllers that a hierarchy lists: none in cgroup v2.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
_UNLIMITED = 1 << 62  # cgroup v1 writes a larger number for that


def tightest() -> tuple[int, Path] | None:
    """The lowest limit, in bytes, of the cgroups above this process, and that one's statistics."""
    limits = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controller, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for cgroup in (own, *own.parents) if controller in _LIMIT_FILES else ():
            folder = _MOUNTS / controller / cgroup
            with contextlib.suppress(OSError, ValueError):  # not visible from here, or "max"
                limit = int((folder / _LIMIT_FILES[controller]).read_text())
                limits.append((limit, folder / "memory.stat"))
    return min((each for each in limits if each[0] < _UNLIMITED), default=None)
