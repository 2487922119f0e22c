"""The machine's own cgroups, for tests of CPU limits."""

import pytest

from hostagent.cpu.cgroups import HEADROOM, Hierarchy, Managed, probe


def _obstacle():
    try:
        probe(Hierarchy.find())
    except (OSError, Managed) as error:
        return str(error)
    return ""


_OBSTACLE = _obstacle()
needs_cgroups = pytest.mark.skipif(bool(_OBSTACLE), reason=f"cannot write cgroups: {_OBSTACLE}")


def limit_of(pid="self"):
    """The CPUs that an agent has set aside for a process. None if it sets no limit."""
    cgroup = Hierarchy.find().of(pid)
    try:
        quota, period = cgroup.quota()
    except OSError:
        return None
    made = quota and cgroup.path.name.startswith("switchsum-")
    return quota / period / HEADROOM if made else None
