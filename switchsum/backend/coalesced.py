"""Collectives over lists of tensors, carried one tensor at a time.

Torch's functional collectives call these even for one tensor. Left to the base class, they would
pass the collectives in the channel's queue, and enter Gloo with the GIL held. That can deadlock:
Gloo's threads free tensors, which takes the GIL, while they hold the lock of their own queue.
"""

# mypy: disable-error-code="override, assignment"

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from switchsum.backend.inner import InnerCollectives


class CoalescedCollectives(InnerCollectives):
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        options = c10d.AllreduceOptions()
        if opts is not None:
            options.reduceOp, options.timeout = opts.reduceOp, opts.timeout
        return Several([self.allreduce([tensor], options) for tensor in tensors], tensors)

    def allgather_coalesced(
        self, by_rank: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        pairs = list(zip(zip(*by_rank, strict=True), inputs, strict=True))
        works = [self.allgather([list(outputs)], [input], opts) for outputs, input in pairs]
        return Several(works, [tensor for outputs in by_rank for tensor in outputs])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        pairs = list(zip(outputs, inputs, strict=True))
        return Several([self.all_gather_single(*pair, opts) for pair in pairs], outputs)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        pairs = list(zip(outputs, inputs, strict=True))
        return Several([self.reduce_scatter_single(*pair, opts) for pair in pairs], outputs)

    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced


class Several(dist.Work):
    """Waits for each part on the caller's thread, which is how NCCL orders the caller's stream."""

    def __init__(self, parts: Iterable[dist.Work | None], outputs: list[Tensor]) -> None:
        super().__init__()
        self._parts = [part for part in parts if part is not None]  # NCCL's, if not asynchronous
        self._outputs = list(outputs)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def get_future(self) -> torch.futures.Future[Any]:
        def outputs(collected: torch.futures.Future[Any]) -> list[Tensor]:
            collected.wait()
            return self._outputs

        return torch.futures.collect_all([part.get_future() for part in self._parts]).then(outputs)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs
