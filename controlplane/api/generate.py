"""Regenerate the API's Python code from controller.proto: `python -m controlplane.api.generate`."""

import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def generate(destination: Path = ROOT) -> None:
    """Write the messages, the stubs and their types under `destination`/controlplane/api."""
    scripts = Path(sysconfig.get_path("scripts"))
    command = [sys.executable, "-m", "grpc_tools.protoc", "--proto_path=."]
    command += [f"--plugin={scripts / f'protoc-gen-{name}'}" for name in ("mypy", "mypy_grpc")]
    command += [f"--{name}_out={destination}" for name in ("python", "grpc_python")]
    command += [f"--{name}_out=quiet:{destination}" for name in ("mypy", "mypy_grpc")]
    subprocess.run([*command, "controlplane/api/controller.proto"], cwd=ROOT, check=True)


if __name__ == "__main__":
    try:
        generate()
    except subprocess.CalledProcessError:
        sys.exit("protoc failed; it needs the packages of switchsum[dev]")
