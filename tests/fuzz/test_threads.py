"""The engine's C with all its threads, under the sanitizers. threads.c says what it does."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.support.sanitizers import MEMORY_CHECKS, clang, compile_engine, needs

pytestmark = [pytest.mark.slow, needs("tsan"), needs("asan")]


@pytest.mark.parametrize("sanitizers", ["thread", MEMORY_CHECKS])
def test_calls_regroupings_and_stops_from_many_threads(tmp_path, sanitizers):
    engine = compile_engine(tmp_path, sanitizers, "-Dmmap=map_once", "-Dmunmap=keep_mapped")
    clang(tmp_path, sanitizers, Path(__file__).with_name("threads.c"), *engine, "-o", "threads")
    # Older runtimes cannot place their shadow memory under a recent kernel's random addresses.
    done = subprocess.run(
        ["setarch", "-R", tmp_path / "threads"], capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr[:8000]
    assert all(map(int, re.findall(r"\d+", done.stdout))), done.stdout
    assert "copies" in done.stdout
