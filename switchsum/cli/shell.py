"""`switchsum shell`: p4runtime-shell on a switch, from an environment of its own.

It pins protobuf below 3.21 and IPython 7.31, which no training environment can live with.
"""

import fcntl
import os
import secrets
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from switchsum.cli import fabric as flags
from switchsum.cli.errors import UserError
from switchsum.cli.target import Address, LabName, Target, attach

_REQUIREMENT = "p4runtime-shell==0.0.6"


def _install() -> Path:
    """The Python of that environment, which the first call makes."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "switchsum")
    folder = cache / f"{_REQUIREMENT.replace('==', '-')}-py{sys.version_info.minor}"
    python, whole = folder / "bin" / "python", folder / "complete"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (whole.exists() and python.exists()):
                print(f"Installing {_REQUIREMENT} into {folder}", file=sys.stderr)
                for step in (
                    [sys.executable, "-m", "venv", "--clear", str(folder)],
                    [str(python), "-I", "-m", "pip", "install", "--quiet", _REQUIREMENT],
                ):
                    subprocess.run(
                        step, capture_output=True, text=True, errors="replace", check=True
                    )
                whole.touch()
    except subprocess.CalledProcessError as error:
        cause = (error.stderr or error.stdout or "no message").strip().splitlines()[-1]
        raise UserError(f"cannot install {_REQUIREMENT}: {cause}") from None
    except OSError as error:
        raise UserError(f"cannot write {cache}: {error.strerror}; set XDG_CACHE_HOME") from None
    return python


def shell(
    switch: Annotated[str, typer.Argument(metavar="SWITCH", help="Its name in the topology.")],
    lab: LabName = None,
    controller: Address = None,
    credentials: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The controller's, for a switch that takes TLS."),
    ] = None,
) -> None:
    """Open p4runtime-shell on a switch. It can read, beside the running controller."""
    from switchsum.lab.client import Lab
    from switchsum.lab.layout import CONTROLLER

    with Target(lab, controller).connect() as client:
        known = {each.name: each for each in client.status().switches}
    if switch not in known:
        raise UserError(f"there is no switch {switch!r}; there are {', '.join(list(known)[:16])}")
    if (found := known[switch]).state != "up":
        raise UserError(f"switch {switch} is {found.state}: {found.reason}")
    with flags.tidy_end():
        place = None if lab is None else Lab(lab)
        keys = place.folder / "credentials" if place else credentials
        # The controller bids the time in microseconds, so this is far too low to write.
        options = ["--election-id", f"0,{1 + secrets.randbelow(1 << 30)}"]
        options += ["--grpc-addr", found.p4runtime, "--device-id", str(found.device_id)]
        if found.tls:
            files = {"--cacert": "ca.pem", "--cert": "cert.pem", "--private-key": "key.pem"}
            if keys is None or not all(os.access(keys / f, os.R_OK) for f in files.values()):
                raise UserError(f"switch {switch} takes TLS; give a readable --credentials DIR")
            options += ["--ssl", *(f"{flag}={keys / file}" for flag, file in files.items())]
        command = [str(_install()), "-I", "-m", "p4runtime_sh", *options]
        if place is None:
            os.execv(command[0], command)
        attach(place, CONTROLLER, command)
