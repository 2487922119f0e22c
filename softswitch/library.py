"""Finds or compiles the shared libraries. Standard library only, since the build uses it too."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from softswitch.errors import ProgramError, SwitchError

PACKAGE = Path(__file__).resolve().parent
NATIVE = PACKAGE / "native"
PROGRAM_HEADERS = ("bytes.h", "program.h", "table.h", "wide.h")
PROGRAM_PREFIX = "_program_"
FLAGS = ("-O3", "-std=gnu11", "-fvisibility=hidden")
COMPILE_SECONDS = 120


def program_name(source: str) -> str:
    """The name under which the build stores this translation."""
    digest = hashlib.sha256(source.encode())
    for header in PROGRAM_HEADERS:
        digest.update((NATIVE / header).read_bytes())
    return PROGRAM_PREFIX + digest.hexdigest()[:24]


def built_path(name: str) -> Path:
    return PACKAGE / f"{name}{sysconfig.get_config_var('EXT_SUFFIX')}"


def load_runtime() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(built_path("_runtime")))
    except OSError as error:
        raise SwitchError(f"the native switch is not built ({error}); reinstall it") from error


@functools.cache
def load_program(source: str) -> ctypes.CDLL:
    """The library built with the package if there is one, else one compiled now."""
    path = built_path(program_name(source))
    if path.exists():
        return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory(prefix="switchsum-") as folder:
        path = Path(folder, path.name)
        _compile(source, path)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise ProgramError(
                f"cannot load the compiled pipeline ({error}); set TMPDIR to another folder"
            ) from error


def _compile(source: str, output: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    command = [*compiler, *FLAGS, "-shared", "-fPIC", f"-I{NATIVE}", "-o", str(output), "-xc", "-"]
    try:
        done = subprocess.run(
            command,
            input=source,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=COMPILE_SECONDS,
        )
    except OSError as error:
        raise ProgramError(
            f"this pipeline needs a C compiler, and {compiler[0]} does not start "
            f"({error.strerror}); install one or set CC"
        ) from error
    except subprocess.TimeoutExpired as error:
        raise ProgramError(f"the pipeline did not compile within {COMPILE_SECONDS} s") from error
    if done.returncode:
        reason = next((line for line in done.stderr.splitlines() if "error" in line), "no message")
        raise ProgramError(f"{compiler[0]} failed on the translated pipeline: {reason[:200]}")
