"""Memory that a rank shares with its agent. It has no name, so it goes with its last user."""

import fcntl
import mmap
import os


def allocate(size: int) -> int:
    descriptor = os.memfd_create("switchsum", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    return descriptor


def attach(descriptor: int) -> mmap.mmap:
    # A file that can shrink would let a rank kill the agent with SIGBUS.
    if not fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
        raise ValueError("the shared memory is not sealed against shrinking")
    memory = mmap.mmap(descriptor, 0)
    memory.madvise(mmap.MADV_DONTFORK)  # or DataLoader workers would keep it alive
    return memory
