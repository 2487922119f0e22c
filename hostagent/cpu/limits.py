"""Holds the jobs on this host to the shares of its CPUs that the controller gives them."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from hostagent.cpu import cgroups
from hostagent.cpu.cgroups import Cgroup, Hierarchy, Made, Managed, Named

log = logging.getLogger(__name__)

_TICKS = os.sysconf("SC_CLK_TCK")
_NAME_ANOTHER = "name a cgroup that the agent's user may write, with no quotas below it"
_DELEGATE = (
    "start the agent and its jobs in one cgroup that is delegated to their user, "
    "such as the shell of `systemd-run --user --scope -p Delegate=cpu bash`"
)


def _waited(pid: int) -> float:
    """Seconds that its main thread has been ready to run, on a kernel that counts them."""
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0


def family(pids: Iterable[int]) -> dict[int, float]:
    """These processes and their descendants, with the CPU seconds that each used or waited for.

    Waiting counts, or a job on a crowded host would seem not to want its share.
    """
    children, seconds = defaultdict(list), {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            fields = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()
            children[int(fields[1])].append(int(name))
            seconds[int(name)] = (int(fields[11]) + int(fields[12])) / _TICKS
    found, queue = {}, [pid for pid in pids if pid in seconds]
    for pid in queue:
        if pid not in found and pid != os.getpid():
            found[pid] = seconds[pid] + _waited(pid)
            queue += children[pid]
    return found


class Cpus:
    """This host's. Raises ValueError for a named cgroup that is none."""

    def __init__(self, named: Mapping[str, Path], hierarchy: Hierarchy | None = None) -> None:
        self._named = {job: _existing(job, path) for job, path in named.items()}
        self._hierarchy = hierarchy
        self._said: set[str | None] = set()
        self.count = float(len(os.sched_getaffinity(0)))
        for job, cgroup in self._named.items():
            try:
                cgroups.restore(cgroup)
            except OSError as error:
                self.complain(job, error)
        try:
            self._hierarchy = hierarchy = hierarchy or Hierarchy.find()
            self.count = hierarchy.cpus()
            cgroups.sweep(hierarchy)
            cgroups.probe(hierarchy)
        except (OSError, Managed) as error:
            self._hierarchy = None
            self.complain(None, error)

    def can_limit(self, job: str) -> bool:
        return job in self._named or self._hierarchy is not None

    def require_own(self, job: str, ranks: Iterable[int]) -> None:
        """Raise Managed if limiting the job would take its ranks from something else."""
        if job not in self._named and self._hierarchy is not None:
            cgroups.require_own(self._hierarchy, job, ranks)

    def cgroup_for(self, job: str) -> Made | Named:
        if job in self._named:
            return Named(self._named[job])
        assert self._hierarchy is not None
        return Made(self._hierarchy)

    def complain(self, job: str | None, error: OSError | Managed) -> None:
        """What the kernel refuses is said once for each named cgroup, and once for all others."""
        if isinstance(error, Managed):
            log.warning("%s without CPU limits: %s", _going_on(job), error)
        elif (subject := job if job in self._named else None) not in self._said:
            self._said.add(subject)
            log.warning(
                "cannot write cgroups (%s%s), so %s without CPU limits; %s",
                f"{error.filename}: " if error.filename else "",
                error.strerror,
                _going_on(subject),
                _NAME_ANOTHER if subject else _DELEGATE,
            )


def _going_on(job: str | None) -> str:
    return f"job {job} goes on" if job else "jobs go on"


def _existing(job: str, path: Path) -> Cgroup:
    cgroup = Cgroup(path.absolute(), (path / "cpu.max").exists())
    try:
        cgroup.quota()
    except (OSError, ValueError):
        raise ValueError(
            f"--cgroup {job}={path}: it has no cpu.max or cpu.cfs_quota_us to read; "
            "give the folder of a cgroup with the CPU controller"
        ) from None
    return cgroup


class Limit:
    """One job's. Its processes are in a cgroup of the agent's only while there is a limit."""

    def __init__(self, cpus: Cpus, job: str) -> None:
        self._cpus, self._job = cpus, job
        self._lock = threading.Lock()
        self._cgroup: Made | Named | None = None
        self._ranks: list[int] = []
        self._seconds: dict[int, float] = {}
        self.works = cpus.can_limit(job)

    def measure(self, ranks: Iterable[int]) -> float:
        """The CPU seconds wanted since the last call, for each of the host's CPUs."""
        self._ranks = list(ranks)
        before, self._seconds = self._seconds, family(self._ranks)
        used = sum(max(0.0, now - before.get(pid, now)) for pid, now in self._seconds.items())
        return used / self._cpus.count

    def set(self, share: float) -> None:
        """Limit the processes last measured. A share of 0 lifts the limit."""
        with self._lock:
            try:
                if self.works and 0 < share < 1:
                    self._cpus.require_own(self._job, self._ranks)
                    self._cgroup = self._cgroup or self._cpus.cgroup_for(self._job)
                    self._cgroup.limit(share * self._cpus.count, self._seconds)
                    return
            except (OSError, Managed) as error:
                self.works = False
                self._cpus.complain(self._job, error)
            cgroup, self._cgroup = self._cgroup, None
            try:
                if cgroup is not None:
                    cgroup.undo()
            except OSError as error:
                log.warning("job %s: cannot remove its cgroup: %s", self._job, error)

    def close(self) -> None:
        self.works = False
        self.set(0.0)
