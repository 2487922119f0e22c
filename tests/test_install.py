"""Each kind of package installs outside the checkout, and the demo runs from it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[1]


def run(folder, *command):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An environment with only torch, and the last commit's sdist with the wheel built from it."""
    folder = tmp_path_factory.mktemp("install")
    run(folder, "git", "clone", ROOT, "clone")
    run(folder, sys.executable, "-m", "build", "--outdir", "dist", "clone")
    run(folder, sys.executable, "-m", "venv", "venv")
    run(folder, "venv/bin/pip", "install", os.environ.get("TORCH", "torch"))
    return folder


@pytest.mark.parametrize("kind", ["*.whl", "*.tar.gz", "git"])
def test_the_demo_runs_from(kind, folder):
    git = f"git+file://localhost{ROOT}"  # beside a name, older pips refuse a URL with no host
    source = git if kind == "git" else next(folder.glob(f"dist/{kind}")).as_uri()
    run(folder, "venv/bin/pip", "uninstall", "--yes", "switchsum")
    run(folder, "venv/bin/pip", "install", f"switchsum[demo] @ {source}")
    where = run(folder, "venv/bin/python", "-c", "import p4src; print(p4src.__path__[0])").strip()
    assert Path(where).is_relative_to(folder / "venv")
    assert Path(where, "switchsum.lua").exists()
    said = run(folder, "venv/bin/switchsum", "demo", "--epochs=2")
    assert said.count("the same weights") == 2
    run(folder, "venv/bin/switchsum", "run", "--topo", "two-racks.yaml", "--", "true")
