"""Builds C with clang's sanitizers."""

import shutil
import subprocess
from pathlib import Path

import pytest

from hostagent.engine import build

MEMORY_CHECKS = "address,undefined"


def needs(runtime):
    """A mark that skips a test without clang and that runtime."""
    found = False
    if shutil.which("clang"):
        asked = subprocess.run(["clang", "-print-resource-dir"], capture_output=True, text=True)
        found = any(Path(asked.stdout.strip()).glob(f"lib/*/libclang_rt.{runtime}*"))
    return pytest.mark.skipif(not found, reason="needs clang and its sanitizer runtime")


def clang(folder, sanitizers, *arguments):
    checks = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    flags = ["-O1", "-g", "-fno-inline", "-D_GNU_SOURCE=1", f"-I{folder}", *checks]
    subprocess.run(["clang", *flags, *arguments], cwd=folder, check=True)


def compile_engine(folder, sanitizers, *flags):
    """Return the arguments that build a program with it."""
    (folder / "protocol.h").write_text(build.protocol_header())
    flags = [*build.FLAGS, f"-I{folder}", f"-I{build.NATIVE}", *flags]
    clang(folder, sanitizers, *flags, "-c", *build.NATIVE.glob("*.c"))
    subprocess.run(["ar", "rc", "engine.a", *folder.glob("*.o")], cwd=folder, check=True)
    return [*flags, folder / "engine.a", "-lm", "-lcrypto"]
