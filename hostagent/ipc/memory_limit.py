"""Finds the memory limit of this process's container, or of its job under a scheduler."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path

_MEMBERSHIP, _MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controllers that a hierarchy lists: none in cgroup v2.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
_UNLIMITED = 1 << 62  # cgroup v1 writes a larger number for that


def tightest() -> tuple[int, Path] | None:
    """The lowest limit, in bytes, of the cgroups above this process, and that one's statistics."""
    limits = []
    for file in _limit_files(
        _MEMBERSHIP.read_text(errors="surrogateescape") if _MEMBERSHIP.exists() else "", _MOUNTS
    ):
        with contextlib.suppress(OSError, ValueError):  # "max"
            if (limit := int(file.read_bytes())) < _UNLIMITED:
                limits.append((limit, file.with_name("memory.stat")))
    return min(limits, default=None)


@functools.lru_cache(1)
def _limit_files(membership: str, mounts: Path) -> list[Path]:
    """Those that are visible from here. Each process group asks."""
    files = []
    for line in membership.splitlines():
        _, controller, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for cgroup in (own, *own.parents) if controller in _LIMIT_FILES else ():
            files.append(mounts / controller / cgroup / _LIMIT_FILES[controller])
    return list(filter(os.path.exists, files))
