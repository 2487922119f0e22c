"""Builds the C parts: the agent's as a cffi module, and the switch's as libraries for ctypes."""

import copy
import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))

from hostagent.engine import build as engine
from softswitch import library
from softswitch.translate import translate

WARNINGS = ["-Wall", "-Wextra"] + (["-Werror"] if os.getenv("SWITCHSUM_WERROR") == "1" else [])


def files(folder: str, pattern: str) -> list[str]:
    return sorted(str(path) for path in Path(folder).glob(pattern))


class Program(Extension):
    """A compiled P4 program for the native switch. Its C is written during the build."""

    def __init__(self, source: str) -> None:
        super().__init__(
            f"softswitch.{library.program_name(source)}",
            sources=[],
            include_dirs=["softswitch/native"],
            extra_compile_args=[*library.FLAGS, *WARNINGS],
        )
        self.source = source


class BuildLibraries(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if isinstance(ext, Program):
            path = Path(self.build_temp, f"{ext.name}.c")
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or path.read_text() != ext.source:
                path.write_text(ext.source)
            ext.sources = [str(path)]
        elif ext.name == engine.MODULE:
            (folder := Path(self.build_temp, "engine")).mkdir(parents=True, exist_ok=True)
            (folder / "protocol.h").write_text(engine.protocol_header())
            engine.bindings(path := folder / "bindings.c")
            ext = copy.copy(ext)  # generated files are no part of the source distribution
            ext.sources = [*ext.sources, str(path)]
            ext.include_dirs = [*ext.include_dirs, str(folder)]
        super().build_extension(ext)

    def run(self) -> None:
        super().run()
        current = {Path(self.get_ext_fullpath(ext.name)) for ext in self.extensions}
        folder = Path(self.get_ext_fullpath("softswitch._runtime")).parent
        for stale in set(folder.glob(f"{library.PROGRAM_PREFIX}*.so")) - current:
            stale.unlink()


def libraries() -> list[Extension]:
    found = [
        Extension(
            "softswitch._runtime",
            sources=files("softswitch/native", "*.c"),
            depends=files("softswitch/native", "*.h"),
            extra_compile_args=[*library.FLAGS, *WARNINGS],
        ),
        Extension(
            engine.MODULE,
            sources=files("hostagent/engine/native", "*.c"),
            depends=[*files("hostagent/engine/native", "*.h"), "p4src/protocol.py"],
            include_dirs=["hostagent/engine/native"],
            libraries=["m", "crypto"],
            extra_compile_args=["-O3", *engine.FLAGS, *WARNINGS],
        ),
    ]
    configs = files("p4src/compiled", "v1model-*/switchsum.json")
    sources = {translate(Path(config).read_bytes()).source for config in configs}
    return found + [Program(source) for source in sorted(sources)]


setup(ext_modules=libraries(), cmdclass={"build_ext": BuildLibraries})
