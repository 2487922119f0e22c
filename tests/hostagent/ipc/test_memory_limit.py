"""A buffer that would take a container past its memory limit is refused."""

import pytest

from hostagent.ipc import memory_limit
from hostagent.ipc.queue import Call, Outcome, Queue
from hostagent.ipc.request import Kind, Request

MIB = 1 << 20


def swap_free():
    with open("/proc/meminfo") as facts:
        return next(int(line.split()[1]) for line in facts if line.startswith("SwapFree")) << 10


@pytest.mark.parametrize(
    ("membership", "folder", "name", "unlimited", "keys"),
    [
        ("0::/job/step", "job", "memory.max", "max", ("anon", "shmem", "file")),
        (
            "1:cpu:/\n4:memory:/job/step",
            "memory/job",
            "memory.limit_in_bytes",
            "9223372036854771712",
            ("total_rss", "total_shmem", "total_cache"),
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_limit_above_counts(tmp_path, monkeypatch, membership, folder, name, unlimited, keys):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / name).write_text(unlimited)
    (tmp_path / folder / name).write_text(f"{100 * MIB}\n")
    used = zip(keys, (60 * MIB, 20 * MIB, 90 * MIB), strict=True)  # the page cache can be dropped
    (tmp_path / folder / "memory.stat").write_text("".join(f"{key} {n}\n" for key, n in used))
    monkeypatch.setattr(memory_limit, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory_limit, "_MOUNTS", tmp_path)

    queue = Queue()
    for size, outcome in (21 * MIB + swap_free(), Outcome.NO_MEMORY), (19 * MIB, Outcome.DONE):
        call = Call(Request("sum", 9, Kind.SUM, values=size // 4))
        assert queue.reserve(call.native) == outcome
    queue.close()
