"""Each kind of package installs outside the checkout, and works there."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.machines import Machines, needs_machines
from tests.support.spares import said, stop

pytestmark = pytest.mark.timeout(1800)
ROOT = Path(__file__).parents[1]
TORCH = os.environ.get("TORCH", "torch")
COMPILER = re.compile(r"(.*-)?(cc|c89|c99|gcc|[cg]\+\+|clang|clang\+\+|tcc|as|ld)(-[\d.]+)?")
needs_wheel = pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")

RANK = """
import hashlib, torch, torch.distributed as dist, switchsum
dist.init_process_group("switchsum")
digest = hashlib.sha256()
for count in 7, 300_001:
    seeded = torch.Generator().manual_seed(dist.get_rank())
    values = torch.randint(-(2**23), 2**23, (count,), generator=seeded) / 2**20
    dist.all_reduce(values)
    digest.update(values.numpy().tobytes())
assert switchsum.stats()["bytes"]["switch"]
print("digest", digest.hexdigest())
dist.destroy_process_group()
"""


def run(folder, *command, **env):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | env
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has a clone of the last commit."""
    run(folder := tmp_path_factory.mktemp("install"), "git", "clone", ROOT, "clone")
    return folder


@pytest.fixture(scope="module")
def wheel(folder):
    run(folder / "clone", "make", "wheel", f"PYTHON={sys.executable}")
    [wheel] = folder.glob(f"clone/dist/*-manylinux_2_28_{platform.machine()}.whl")
    return wheel


@pytest.fixture(scope="module")
def training(folder):
    """The programs of an environment with only torch."""
    run(folder, sys.executable, "-m", "venv", "venv")
    run(folder, "venv/bin/pip", "install", TORCH)
    return folder / "venv/bin"


@pytest.fixture(scope="module")
def no_compiler(folder):
    """Variables with which every program is found but the compilers."""
    (programs := folder / "programs").mkdir()
    for directory in filter(os.path.isdir, os.get_exec_path()):
        for path in Path(directory).iterdir():
            if not COMPILER.fullmatch(path.name) and not os.path.lexists(programs / path.name):
                (programs / path.name).symlink_to(path)
    return {"PATH": str(programs), "CC": ""}


@pytest.mark.install
@pytest.mark.parametrize("kind", [pytest.param("wheel", marks=needs_wheel), "sdist", "git", "path"])
def test_the_demo_runs_from(kind, folder, training, no_compiler, request):
    if kind == "wheel":
        source = f"{request.getfixturevalue('wheel')}[demo]"
    elif kind == "sdist":
        run(folder, sys.executable, "-m", "build", "--sdist", "--outdir", "sdist", "clone")
        source = f"{next(folder.glob('sdist/*'))}[demo]"
    elif kind == "git":  # beside a name, older pips refuse a URL with no host
        source = f"switchsum[demo] @ git+file://localhost{ROOT}"
    else:
        source = "./clone[demo]"
    run(folder, training / "pip", "uninstall", "--yes", "switchsum")
    run(folder, training / "pip", "install", source, **(no_compiler if kind == "wheel" else {}))
    where = run(folder, training / "python", "-c", "import p4src; print(p4src.__path__[0])").strip()
    assert Path(where).is_relative_to(training.parent)
    assert Path(where, "switchsum.lua").exists()
    switchsum = training / "switchsum"
    assert run(folder, switchsum, "demo", "--epochs=2", **no_compiler).count("same weights") == 2
    run(folder, switchsum, "run", "--topo", "two-racks.yaml", "--", "true", **no_compiler)


@pytest.mark.install
@needs_wheel
def test_the_wheel_has_libcrypto_with_its_licence_and_chooses_its_instructions(wheel):
    with zipfile.ZipFile(wheel) as archive:
        [crypto, notice, engine] = (
            archive.read(next(name for name in archive.namelist() if re.search(pattern, name)))
            for pattern in (r"libs/libcrypto", r"NOTICE\.libcrypto", r"engine/_native.*\.so")
        )
    assert b"Apache License" in notice and str(wheel.parents[1]).encode() not in crypto
    if platform.machine() == "x86_64":
        assert all(f"encode_32.{each}".encode() in engine for each in ("avx2", "default"))


@pytest.mark.install
@needs_wheel
@needs_machines
def test_a_spare_machine_needs_neither_torch_nor_a_compiler(folder, wheel, no_compiler):
    run(folder, sys.executable, "-m", "venv", "spare")
    for words in ["-r", wheel.with_name("serve-requirements.txt")], ["--no-deps", wheel]:
        run(folder, "spare/bin/pip", "install", *words, **no_compiler)
    assert not list(folder.glob("spare/lib/*/site-packages/torch*"))
    with Machines() as machines:
        machines.wire("eth0", {"spare": "10.9.0.1/24"})
        env = no_compiler | {"PYTHONPATH": ""}

        def start(*words):
            return machines.start("spare", folder / "spare/bin/switchsum", *words, **env)

        def output(*words):
            process = start(*words)
            assert process.wait(120) == 0, process.output
            return process.output

        serve = start("serve", "--cores", 1)
        env["SWITCHSUM_CONTROLLER"] = said(serve, r"CONTROLLER=(\S+)")[1]
        assert re.search(r"servers +ok", output("doctor"))
        keys = machines.folder / "spare/switchsum/serve/credentials"
        env["SWITCHSUM_TOKEN"] = output("credentials", "token", keys, "--operator").strip()
        assert "holds no lease" in output("ctl", "drain", "spare")
        stop(serve)


@pytest.mark.install
@needs_wheel
@needs_machines
def test_the_wheel_gives_the_same_bits_on_glibc_2_28(folder, wheel):
    """A server and a host run in a root with nothing but that glibc, Python and the packages."""
    machine, minor = platform.machine(), sys.version_info.minor
    create = ["micromamba", "create", "--yes", "--override-channels", "--channel", "conda-forge"]
    run(folder, *create, "--prefix", folder / "old", f"python=3.{minor}", "libstdcxx")
    tags = [f"--platform=manylinux{tag}_{machine}" for tag in ("2014", "_2_26", "_2_27", "_2_28")]
    target = f"--target=old/lib/python3.{minor}/site-packages", "--only-binary=:all:", "--upgrade"
    run(folder, sys.executable, "-m", "pip", "install", *target, *tags, TORCH, wheel)
    [sysroot] = folder.glob("clone/build/wheel/glibc-2.28/*/sysroot")
    root = shutil.copytree(sysroot, folder / "root", symlinks=True)
    for library in "libstdc++.so.6", "libgcc_s.so.1":  # for torch
        shutil.copy(folder / "old/lib" / library, root / "lib64")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    (root / "etc/passwd").write_text("root:x:0:0::/tmp:\n")
    (root / "tmp").mkdir()
    old, new = ["chroot", root, folder / "old/bin/python"], [sys.executable]

    with Machines() as machines:
        addresses = {"spare": "10.9.0.1/24", "h1": "10.9.0.11/24", "h2": "10.9.0.12/24"}
        machines.wire("eth0", addresses)
        for name in addresses:
            for path in "/proc", "/dev", "/sys", folder / "old":
                machines.shell(name, f"mkdir -p {root}{path}; mount --rbind {path} {root}{path}")
        version = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
        said(machines.start("spare", *old, "-c", version), r"glibc 2\.28")
        serve = machines.start("spare", *old, "-m", "switchsum", "serve", "--cores", 1)
        env = {"MASTER_ADDR": "10.9.0.11", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
        env["SWITCHSUM_CONTROLLER"] = said(serve, r"CONTROLLER=(\S+)")[1]
        env["SWITCHSUM_PATH"] = "switch"

        def digests(pythons, **more):
            ranks = [
                machines.start(f"h{rank + 1}", *python, "-c", RANK, RANK=str(rank), **env, **more)
                for rank, python in enumerate(pythons)
            ]
            assert not any(rank.wait(180) for rank in ranks), [rank.output for rank in ranks]
            return {said(rank, r"digest (\w+)")[1] for rank in ranks}

        for precision in "32", "16", "8":
            mixed = digests([old, new], SWITCHSUM_PRECISION=precision)
            assert len(mixed) == 1 and mixed == digests([new, new], SWITCHSUM_PRECISION=precision)


def test_a_spare_machine_gets_every_dependency_but_torch():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lines = (ROOT / "deploy/serve-requirements.txt").read_text().splitlines()
    assert [each for each in needed if not each.startswith("torch")] == lines[1:]


@pytest.mark.parametrize("command", ["demo", "bench"])
def test_a_command_that_needs_torch_says_so(command):
    script = "import sys; from switchsum.cli import main; sys.modules['torch'] = None; main()"
    done = subprocess.run([sys.executable, "-c", script, command], capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and f"`{command}` needs torch" in line
