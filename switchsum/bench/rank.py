"""One rank of the benchmark: `python -m switchsum.bench.rank BACKEND DTYPE ITERATIONS SIZE...`.

A size is in bytes of float32, whatever the type. It prints a line of JSON for each size, and
fails on the first wrong result.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import switchsum
from switchsum import settings
from switchsum.bench import cpu, mpi
from switchsum.bench.sizes import BARRIER

_PERIOD = 262_139
"""A prime, so that no packet, block or chunk that lands in the wrong place still fits."""
_POWERS = 5
_WARM_UPS = 2
_MOST_MPI_VALUES = 1 << 30  # its counts are C ints
_QUICK_BYTES = 1 << 20
_SHORT_BYTES, _RUN = 4096, 50
"""Up to that size, an iteration is a run of so many collectives, and gives their mean time."""


class Values:
    """Inputs that differ by rank, element and iteration, and their sum in float64.

    They repeat one random stretch under changing powers of two, so that checking a large tensor
    takes neither much memory nor much time.
    """

    def __init__(self, rank: int, world: int, unit: float = 2.0**-24, block: int = 0) -> None:
        """`unit` is the most by which a value is rounded, if those of its `block` are below 1."""
        self._block = block
        self._sum = torch.zeros(_PERIOD, dtype=torch.float64)
        for other in range(world):
            values = torch.rand(_PERIOD, generator=torch.Generator().manual_seed(other)) * 2 - 1
            self._sum += values
            if other == rank:
                self._own = values
        # The worst case of adding `world` values below 1, in any order.
        self._tolerance = world * world * unit

    def fill(self, tensor: torch.Tensor, iteration: int) -> None:
        """Write this rank's input."""
        for _, part, factor in _parts(tensor, iteration):
            torch.mul(self._own[: len(part)], factor, out=part)

    def mistake(self, tensor: torch.Tensor, iteration: int) -> str | None:
        """Describe the first element that is not the sum, if there is one."""
        for offset, part, factor in _parts(tensor, iteration):
            expected = self._sum[: len(part)] * factor
            error = (part - expected).abs()
            close = error <= self._tolerance * abs(factor)
            # At a stretch's ends, a block also holds values of the next one's magnitude.
            for end in slice(self._block), slice(_PERIOD - self._block, None):
                close[end] = error[end] <= self._tolerance * 2 ** (_POWERS - 1)
            if not close.all():
                at = int((~close).nonzero()[0])
                return f"element {offset + at} is {float(part[at])!r}, not {float(expected[at])!r}"
        return None


def _parts(tensor: torch.Tensor, iteration: int) -> Iterator[tuple[int, torch.Tensor, float]]:
    for index, offset in enumerate(range(0, len(tensor), _PERIOD)):
        yield offset, tensor[offset : offset + _PERIOD], (-2.0) ** ((iteration + index) % _POWERS)


class _World(NamedTuple):
    rank: int
    size: int
    barrier: Callable[[], object]
    all_reduce: Callable[[torch.Tensor], object]
    close: Callable[[], object]


def _join(backend: str) -> _World:
    if backend == "mpi":
        theirs = mpi.World()

        def all_reduce(tensor: torch.Tensor) -> None:
            for part in (
                tensor.split(_MOST_MPI_VALUES) if len(tensor) > _MOST_MPI_VALUES else [tensor]
            ):
                theirs.sum_floats(part.data_ptr(), len(part))

        return _World(theirs.rank, theirs.size, theirs.barrier, all_reduce, theirs.close)
    os.environ.pop("SWITCHSUM_ENABLE", None)  # or we would stand in for the baseline
    dist.init_process_group(backend)
    place = dist.get_rank(), dist.get_world_size()
    return _World(*place, dist.barrier, dist.all_reduce, dist.destroy_process_group)


def _sent() -> int:
    interface = os.environ["GLOO_SOCKET_IFNAME"]
    return int(Path("/sys/class/net", interface, "statistics/tx_bytes").read_text())


def _bytes_by_path(backend: str) -> dict[str, int]:
    return dict(switchsum.stats()["bytes"]) if backend == "switchsum" else {}


def _measure(
    backend: str, world: _World, dtype: torch.dtype, size: int, iterations: int, values: Values
) -> dict[str, object]:
    # One short collective would mostly time the ranks leaving the barrier before it.
    count = _RUN if size <= _SHORT_BYTES else 1
    tensors = [torch.empty(size // 4, dtype=dtype) for _ in range(count)]
    clocks = cpu.Clocks(world.rank, world.size)
    seconds, spans, sent, paths = [], [], [], set()
    # Reading the CPU clocks would delay a quick collective, so that has iterations for it alone.
    apart = size < _QUICK_BYTES
    for iteration in range(-_WARM_UPS, iterations * (1 + apart)):
        timed, counted = 0 <= iteration < iterations, iteration >= iterations * apart
        for index, tensor in enumerate(tensors):
            values.fill(tensor, iteration + index)
        world.barrier()
        bytes_before_barrier = _sent()
        world.barrier()
        bytes_at_start, before = _sent(), _bytes_by_path(backend)
        world.barrier()
        cpu_at_start = clocks.read() if counted else []
        start = time.perf_counter()
        for tensor in tensors:
            if size == BARRIER:
                world.barrier()
            else:
                world.all_reduce(tensor)
        elapsed = time.perf_counter() - start
        cpu_at_end = clocks.read() if counted else []
        # Anything else now would take a core from the ranks that are still being timed.
        world.barrier()
        if counted:
            spans.append(clocks.spans(cpu_at_start, cpu_at_end))
        if timed:
            seconds.append(elapsed / len(tensors))
            barriers_bytes = 2 * (bytes_at_start - bytes_before_barrier)
            sent.append(max(0, _sent() - bytes_at_start - barriers_bytes) / len(tensors))
            after = _bytes_by_path(backend)
            paths |= {path for path in after if after[path] > before[path]}
        world.barrier()
        for index, tensor in enumerate(tensors):
            if mistake := values.mistake(tensor, iteration + index):
                sys.exit(f"wrong sum of {size} bytes on rank {world.rank}: {mistake}")
    return {
        "seconds": seconds,
        "cpu": spans,
        "bytes": size * count,
        "sent": statistics.median(sent),
        "paths": sorted(paths or [backend]),
    }


def main() -> None:
    """Measure each size on the command line."""
    backend, name, iterations, *sizes = sys.argv[1:]
    dtype, narrow = getattr(torch, name), backend == "switchsum" and settings.codec().carries_halves
    unit = max(torch.finfo(dtype).eps / 2, 2.0**-13 * narrow)
    world = _join(backend)
    values = Values(world.rank, world.size, unit, block=settings.codec().block_values * narrow)
    for size in sizes:
        print(json.dumps(_measure(backend, world, dtype, int(size), int(iterations), values)))
    world.barrier()
    world.close()


if __name__ == "__main__":
    main()
