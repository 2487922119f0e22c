"""New files and folders that appear whole or not at all, also through a power cut."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def make_folder(path: Path) -> None:
    """Make a private folder and its parents, unless it exists. Raises OSError."""
    missing = [each for each in (path, *path.absolute().parents) if not each.exists()]
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    for each in missing:
        _sync(each.parent)


@contextlib.contextmanager
def creating(path: Path) -> Iterator[Path]:
    """Yields the place for a draft, a file or a folder of files, which then becomes `path`.

    Raises OSError: FileExistsError if another process was quicker.
    """
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as scratch:
        yield (draft := Path(scratch, path.name))
        for each in (*draft.glob("*"), draft):
            _sync(each)
        try:
            os.link(draft, path)  # unlike a rename, it replaces nothing
        except OSError:  # a folder, or a file system without hard links
            try:
                if not os.path.lexists(path):
                    draft.rename(path)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise
            if draft.exists():
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
    _sync(path.parent)


def advice(error: OSError, otherwise: str) -> str:
    """Why a write failed, and what to do."""
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    return f"{error.strerror}; {'free some space there' if full else otherwise}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
