"""Hosts with other processors give the same bits. QEMU plays them."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from hostagent.engine import build
from hostagent.engine.codecs import CODECS
from softswitch import library
from softswitch.translate import translate

HERE = Path(__file__).parent
ARM = "aarch64-linux-gnu-gcc"
ARITHMETIC = [
    build.NATIVE / f"{name}.c" for name in ("codec", "codec8", "check", "reduce", "cipher")
]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        platform.machine() != "x86_64" or not (shutil.which(ARM) and shutil.which("qemu-aarch64")),
        reason="needs x86-64, with qemu-user and gcc-aarch64-linux-gnu",
    ),
]


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compile_engine(folder, compiler, *arguments):
    (folder / "protocol.h").write_text(build.protocol_header())
    flags = ["-O3", "-Wall", "-Wextra", "-Werror", *build.FLAGS, "-I.", f"-I{HERE}"]
    run(folder, compiler, *flags, f"-I{build.NATIVE}", *arguments)


def digests_program(folder, compiler):
    compile_engine(folder, compiler, "-static", HERE / "digests.c", *ARITHMETIC, "-lm", "-odigests")
    return folder / "digests"


def digests(program, *emulator):
    return dict(line.split() for line in run(program.parent, *emulator, program).splitlines())


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return digests_program(tmp_path_factory.mktemp("native"), "gcc")


def test_aarch64_gives_the_same_bits(native, tmp_path):
    found = digests(digests_program(tmp_path, ARM), "qemu-aarch64")
    assert found == digests(native)
    assert {f"codec-{precision}" for precision in CODECS} < found.keys()


@pytest.mark.parametrize("model", ["Nehalem", "Haswell"], ids=["without AVX", "AVX2"])
def test_an_older_x86_64_gives_the_same_bits(native, model):
    assert digests(native, "qemu-x86_64", "-cpu", model) == digests(native)


def test_the_rest_of_the_engine_compiles_for_aarch64(tmp_path):
    compile_engine(tmp_path, ARM, "-O1", "-c", *{*build.NATIVE.glob("*.c")} - {*ARITHMETIC})


def test_the_native_switch_builds_for_aarch64(tmp_path):
    config = HERE.parents[1] / "p4src/compiled/v1model-256/switchsum.json"
    (program := tmp_path / "program.c").write_text(translate(config.read_bytes()).source)
    flags = [*library.FLAGS, "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-Wl,-z,defs"]
    for sources in library.NATIVE.glob("*.c"), [program]:
        run(tmp_path, ARM, *flags, f"-I{library.NATIVE}", *sources)
