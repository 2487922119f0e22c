"""Each lab has a folder for its socket, credentials, state and logs, locked while it lives."""

import fcntl
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from switchsum.lab.errors import LabError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}")


def root() -> Path:
    """The folder that holds this user's labs. Whoever can enter it can run commands in them."""
    base = os.environ.get("SWITCHSUM_LAB_DIR") or tempfile.gettempdir()
    path = Path(base).absolute() / f"switchsum-labs-{os.geteuid()}"
    try:
        with suppress(FileExistsError):
            path.mkdir(mode=0o700)
        found = path.lstat()
    except OSError as error:
        raise LabError(f"cannot make {path}: {error.strerror}; set SWITCHSUM_LAB_DIR") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise LabError(f"{path} is not a private folder of yours; set SWITCHSUM_LAB_DIR")
    return path


def folder_of(name: str) -> Path:
    """Where the lab of this name is, or would be."""
    if not _NAME.fullmatch(name):
        raise LabError(f"{name!r} cannot name a lab; use up to 40 letters, digits, '_', '.', '-'")
    return root() / name


def claim(folder: Path) -> None:
    """Make a lab's folder, and hold its lock until this process ends."""
    with _locked(folder.parent):
        if folder.name in _sweep(folder.parent):
            name = folder.name
            raise LabError(f"lab {name} is already up; end it with `switchsum lab down {name}`")
        folder.mkdir(mode=0o700)
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)


def release(folder: Path) -> None:
    """Remove the folder that this process claimed."""
    with suppress(FileNotFoundError), _locked(folder.parent):
        shutil.rmtree(folder, ignore_errors=True)


def living() -> list[str]:
    """The names of the labs that are up. Removes the folders of those whose keeper was killed."""
    with _locked(parent := root()):
        return _sweep(parent)


def _sweep(parent: Path) -> list[str]:
    names = []
    for folder in sorted(filter(Path.is_dir, parent.iterdir())):
        try:
            with _locked(folder, fcntl.LOCK_NB):
                shutil.rmtree(folder, ignore_errors=True)
        except BlockingIOError:
            names.append(folder.name)
    return names


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def socket_address(folder: Path) -> Iterator[str]:
    """The keeper's address, in a form that fits a Unix socket's however deep the folder lies."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/keeper.sock"
    finally:
        os.close(descriptor)


def log_tail(log: Path, start: int = 0, lines: int = 12) -> str:
    """The last lines that a log gained after offset `start`, ready to follow a colon."""
    found = log.read_bytes()[start:].decode(errors="replace").strip().splitlines()[-lines:]
    if len(found) <= 1:
        return " " + (found[0].removeprefix("switchsum: ") if found else "its log is empty")
    return "".join(f"\n    {line}" for line in found)
