"""Memory that a rank shares with its agent. It has no name, so it goes with its last user."""

import ctypes
import fcntl
import mmap
import os

# Pythons that were built for an old libc, as conda's are, have neither these nor os.memfd_create.
_CLOEXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _GET_SEALS, _SEAL_SHRINK = 1033, 1034, 2
_libc = ctypes.CDLL(None, use_errno=True)


def create(size: int) -> int:
    """A file in memory, not yet sealed."""
    descriptor: int = _libc.memfd_create(b"switchsum", _CLOEXEC | _ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, size)
    return descriptor


def allocate(size: int) -> int:
    """A file in memory that can grow, but not shrink."""
    fcntl.fcntl(descriptor := create(size), _ADD_SEALS, _SEAL_SHRINK)
    return descriptor


def require_seal(descriptor: int) -> None:
    """A file that can shrink would let a rank kill the agent with SIGBUS."""
    if not fcntl.fcntl(descriptor, _GET_SEALS) & _SEAL_SHRINK:
        raise ValueError("the shared memory is not sealed against shrinking")


def attach(descriptor: int) -> mmap.mmap:
    require_seal(descriptor)
    memory = mmap.mmap(descriptor, 0)
    memory.madvise(mmap.MADV_DONTFORK)  # or DataLoader workers would keep it alive
    return memory
