"""What the backend asks of CUDA."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from switchsum import compat

_THREADS = "switchsum"  # how the names of the backend's own threads begin


def holds(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def identity(device: torch.device) -> str:
    """The same in every process, whatever CUDA_VISIBLE_DEVICES is."""
    return str(torch.cuda.get_device_properties(device).uuid)


def capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def new_nccl(store: compat.Store, rank: int, size: int, timeout: timedelta, options: object) -> Any:
    """NCCL's backend, which connects at its first use. None if this process cannot have one."""
    if not (dist.is_nccl_available() and torch.cuda.is_available()):
        return None
    return compat.c10d.ProcessGroupNCCL(store, rank, size, compat.nccl_options(options, timeout))


def mark(device: torch.device) -> torch.cuda.Event:
    """An event that follows the kernels which this thread has queued so far."""
    event: torch.cuda.Event = torch.cuda.current_stream(device).record_event()
    return event


def drain(device: torch.device) -> None:
    """Wait for the kernels which this thread has queued so far."""
    torch.cuda.current_stream(device).synchronize()


def adopt(device: torch.device) -> None:
    """On one of our threads, make it the current device. A thread starts on device 0, where every
    rank of a host would make a context."""
    if threading.current_thread().name.startswith(_THREADS):
        torch.cuda.set_device(device)


@functools.cache
def _stream(device: torch.device, inbound: bool) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def beside(device: torch.device, after: torch.cuda.Event, inbound: bool) -> Iterator[Any]:
    """Queue copies on a stream of ours, one for each direction, while kernels run on."""
    adopt(device)
    with torch.cuda.device(device), torch.cuda.stream(stream := _stream(device, inbound)):
        stream.wait_event(after)
        yield stream


def pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


def pin(device: torch.device, address: int, size: int) -> None:
    with torch.cuda.device(device):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, 1))


def unpin(device: torch.device, address: int) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)
