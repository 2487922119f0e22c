"""CPU limits: on the machine's cgroups where they can be written, and on a stand-in for v2."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hostagent.cpu import cgroups
from hostagent.cpu.cgroups import Hierarchy, Made
from hostagent.cpu.limits import Cpus, Limit, family
from tests.support.cgroups import limit_of, needs_cgroups
from tests.support.labs import eventually, switchsum


@pytest.fixture
def rank():
    """A process with a child."""
    process = subprocess.Popen(["sh", "-c", "sleep 600 & wait"], start_new_session=True)
    eventually(lambda: len(family([process.pid])) == 2)
    yield process.pid
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture
def container():
    cgroup = Hierarchy.find().of().child(f"container-{os.getpid()}")
    cgroup.path.mkdir()
    try:
        if cgroup.unified:
            cgroup.write("cgroup.type", "threaded")
        cgroup.set_quota(80_000, 100_000)
        yield cgroup
    finally:
        cgroups.restore(cgroup)
        for thread in cgroup.threads():
            Hierarchy.find().of().take(thread)
        cgroup.path.rmdir()


def limited(cpus, rank, share):
    limit = Limit(cpus, "job")
    limit.measure([rank])
    limit.set(share)
    return contextlib.closing(limit)


@needs_cgroups
def test_a_limit_covers_children_and_puts_them_back(container, rank):
    hierarchy, cpus, pids = Hierarchy.find(), Cpus({}), list(family([rank]))
    for pid in pids:
        container.take(pid)
    with limited(cpus, rank, 0.25) as limit:
        made = hierarchy.of(rank)
        assert [limit_of(pid) for pid in pids] == [0.25 * cpus.count] * 2
        cgroups.sweep()
        limit.set(0.5)
        assert limit_of(rank) == 0.5 * cpus.count
    assert [hierarchy.of(pid) for pid in pids] == [container] * 2
    assert not made.path.exists()


@needs_cgroups
def test_the_kernel_throttles_a_limited_job():
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as busy:
        try:
            with limited(Cpus({}), busy.pid, 0.001) as limit:
                cgroup = Hierarchy.find().of(busy.pid)

                def throttled():
                    words = cgroup.read("cpu.stat")
                    return int(words[words.index("nr_throttled") + 1])

                eventually(throttled)
                eventually(lambda: limit.measure([busy.pid]) > 0)
        finally:
            busy.kill()


@needs_cgroups
def test_a_named_cgroup_never_gets_more_than_it_had_and_is_restored(container, rank):
    cpus = Cpus({"job": container.path})
    with limited(cpus, rank, 0.5 / cpus.count) as limit:
        assert container.quota() == (pytest.approx(50_000, abs=1), 100_000)
        limit.set(0.99)
        assert container.quota() == (80_000, 100_000)
        limit.set(0.1 / cpus.count)
    assert container.quota() == (80_000, 100_000)
    assert not list(container.path.glob("switchsum-*"))


@needs_cgroups
def test_an_agent_cleans_up_after_one_that_was_killed(container, rank):
    code = f"""
import os
from hostagent.cpu.cgroups import *
Made(Hierarchy.find()).limit(0.1, [{rank}])
Named(Cgroup(Path({str(container.path)!r}), {container.unified})).limit(0.1, [])
print(Hierarchy.find().of({rank}).path, flush=True)
os.kill(os.getpid(), 9)"""
    left = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "switchsum-job-" in left
    assert container.quota() == (10_000, 100_000)
    Cpus({"job": container.path})
    assert container.quota() == (80_000, 100_000)
    assert limit_of(rank) is None
    assert not Path(left.strip()).exists()


@pytest.fixture
def unified(tmp_path, rank, monkeypatch):
    """Plain files, laid out as under cgroup v2 for an agent that may use half a CPU."""
    top, proc = tmp_path / "cgroup", tmp_path / "proc"
    files = {
        proc / "self/mountinfo": f"30 24 0:26 / {top} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate",
        top / "cgroup.controllers": "cpuset cpu memory",
        top / "slice/cpu.max": "50000 100000",
        top / "slice/agent/cpu.max": "max 100000",
        top / "user/cgroup.procs": "",
        proc / "self/cgroup": "0::/slice/agent",
        **{proc / f"{pid}/cgroup": "0::/user" for pid in family([rank])},
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")

    def mkdir(path):
        os.mkdir(path)
        (path / "cgroup.threads").touch()

    with monkeypatch.context() as patch:
        patch.setattr(Path, "mkdir", mkdir)
        patch.setattr(Path, "rmdir", lambda path: shutil.rmtree(path))
        yield Hierarchy.find(proc)


def test_cgroup_v2(unified, rank):
    home = unified.of()
    with limited(Cpus({}, unified), rank, 0.5):
        (made,) = [home.child(path.name) for path in home.path.glob("switchsum-job-*")]
        assert home.read("cgroup.subtree_control") == ["+cpu"]
        assert made.read("cgroup.type") == ["threaded"]
        assert made.read("cpu.max") == ["7500", "20000"]
        assert made.read("cpu.weight") == ["50"]
        assert int(*made.read("cgroup.procs")) in family([rank])
        made.write("cgroup.threads", rank)
    assert unified.top.child("user").read("cgroup.procs") == [str(rank)]
    assert not made.path.exists()

    with limited(Cpus({"job": home.path}, unified), rank, 0.5):
        assert home.read("cpu.max") == ["25000", "100000"]
    assert home.read("cpu.max") == ["max", "100000"]


@pytest.mark.parametrize("from_the_start", [True, False])
def test_where_cgroups_cannot_be_written_it_says_so_once(unified, rank, caplog, from_the_start):
    cpus = None if from_the_start else Cpus({}, unified)
    control = unified.of().path / "cgroup.subtree_control"
    control.unlink(missing_ok=True)
    os.mkdir(control)
    with pytest.raises(IsADirectoryError):
        Made(unified)
    cpus = cpus or Cpus({}, unified)
    for _ in range(2):
        with limited(cpus, rank, 0.5) as limit:
            assert not limit.works
    assert ["without CPU limits" in message for message in caplog.messages] == [True]
    assert not list(unified.of().path.glob("switchsum-*"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--cgroup a={}", "without --limit-cpu"),
        ("--limit-cpu --cgroup {}", "JOB=PATH"),
        ("--limit-cpu --cgroup a={}", "no cpu.max"),
    ],
)
def test_a_wrong_cgroup_flag_gets_one_line(flags, cause, tmp_path):
    ended = switchsum("agent", "--socket", tmp_path.name, *flags.format(tmp_path).split())
    assert ended.returncode != 0
    assert [cause in line for line in ended.stderr.splitlines()] == [True]
