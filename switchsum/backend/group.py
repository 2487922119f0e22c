"""The process group: sends each collective to the agent, to Gloo or to NCCL."""

# mypy: disable-error-code="override"

from __future__ import annotations

import atexit
import contextlib
import ctypes
import itertools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from hostagent.ipc.request import Kind
from switchsum import settings
from switchsum.backend import NAME, reductions, rendezvous
from switchsum.backend.calls import (
    describe,
    listed,
    needs_native_future,
    options_of,
)
from switchsum.backend.channel import Operation
from switchsum.backend.coalesced import CoalescedCollectives
from switchsum.backend.connection import Failure
from switchsum.backend.delegated import Delegated, Stage
from switchsum.backend.reductions import barrier_request, operation_name, plain_request
from switchsum.backend.tensors import is_plain
from switchsum.backend.work import Work

_AllreduceOptions, _STRIDED, _EXACT = c10d.AllreduceOptions, torch.strided, Kind.EXACT
_EXIT_SECONDS = 2.0  # for collectives that are still pending when the script ends


class ProcessGroupSwitchsum(CoalescedCollectives):
    """After a collective has failed, every later one raises the same cause."""

    def __init__(
        self, store: c10d.Store, rank: int, size: int, timeout: timedelta, labels: list[int]
    ) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._timeout = timeout.total_seconds()
        self._store = store = rendezvous.fresh_store(store, size)
        self._codec = codec = settings.codec()
        self.connection, self._channel = rendezvous.join(store, rank, labels, timeout, codec)
        self._alone = size == 1
        self.counters = self._channel.counters
        self.models = itertools.count()
        self.before_shutdown: list[Callable[[], None]] = []
        atexit.register(self._leave)
        self._gpu = torch.cuda.is_available()
        self._finished = Work([]).finish()

        # Whatever torch dispatches in C++, past these methods, goes straight to the inner groups.
        kinds = dist.ProcessGroup.BackendType
        self._gloo = c10d.ProcessGroupGloo(c10d.PrefixStore("gloo", store), rank, size, timeout)
        self._register_backend(torch.device("cpu"), kinds.GLOO, self._gloo)
        self._set_default_backend(kinds.GLOO)
        self._nccl = None
        if self._gpu and dist.is_nccl_available():
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._nccl = c10d.ProcessGroupNCCL(c10d.PrefixStore("nccl", store), rank, size, options)
            self._register_backend(torch.device("cuda"), kinds.NCCL, self._nccl)

    @property
    def timeout(self) -> float:
        return self._timeout

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> c10d.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()
        super().set_timeout(timeout)

    def shutdown(self) -> None:
        if sys.exc_info()[0] is None and self.connection.ended is None:
            for finish in list(self.before_shutdown):
                with contextlib.suppress(Failure):
                    finish()
        self._leave(None)
        super().shutdown()

    def abort(self) -> None:
        self._leave(0.0)

    def _leave(self, patience: float | None = _EXIT_SECONDS) -> None:
        atexit.unregister(self._leave)
        self._channel.close(patience)
        if self._channel.broken:
            # Gloo's destructor waits for its threads, which may be waiting for the dead rank.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gloo))

    def allreduce(self, tensors: Any, opts: Any = None, **named: Any) -> dist.Work:
        # The short way, for a blocking call with a tensor that C can read as it is.
        if (
            type(opts) is _AllreduceOptions
            and type(tensors) is list
            and len(tensors) == 1
            and not (opts.asyncOp or self._alone or profiler._is_profiler_enabled)
            and (tensor := tensors[0]).is_cpu
            and tensor.layout is _STRIDED
            and is_plain(tensor)
            and (
                asked := plain_request(
                    tensor.dtype, tensor.numel(), hash(opts.reduceOp), self._timeout
                )
            )
            and (address := tensor.data_ptr())
            and self._channel.run(asked[0], asked[1], address, tensor, opts)
        ):
            return self._finished if asked[0].kind == _EXACT else Work(tensors).finish()
        tensors, opts = listed(tensors), options_of(_AllreduceOptions, opts, "reduceOp", **named)
        op = operation_name(opts.reduceOp)
        description = describe("all_reduce", tensors, op)
        if op == "SUM" and needs_native_future(tensors[0], self._codec):
            self._channel.submit(Operation(description, []), self._timeout, wait=True)
            native: dist.Work = self._gloo.allreduce(tensors, opts)
            return native
        operation = reductions.choose(tensors[0], op, description, self._codec, self.size())
        if operation is not None and len(tensors) == 1:
            if self._alone:
                return operation.work.finish()
            return self._submit(operation, opts)
        return self._delegate(
            description,
            tensors[0],
            opts,
            lambda base: base.allreduce(tensors, opts),
            lambda stage: self._gloo_allreduce(stage, stage.writes(tensors), opts.reduceOp),
        )

    def maximum(self, description: str, values: Tensor, timeout: float, wait: bool) -> Work:
        """An all-reduce of a few values, which errors call by that description."""
        operation = reductions.SmallReduction(description, [values], values, "MAX")
        return self._channel.submit(operation, timeout, wait)

    def sum_floats(self, tensor: Tensor) -> None:
        """Sum in floating point, for values whose magnitudes lie too far apart for lanes."""
        stage, total = Stage(), dist.ReduceOp(dist.ReduceOp.SUM)
        start = self._gloo_allreduce(stage, stage.writes([tensor]), total)
        operation = Delegated(describe("average_copies", [tensor]), stage, start)
        self._channel.submit(operation, self._timeout, wait=True)

    def barrier(self, opts: Any = None, **named: Any) -> dist.Work:
        if not isinstance(opts, c10d.BarrierOptions):
            opts = options_of(c10d.BarrierOptions, opts, "timeout", **named)
        if self._gpu and torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        blocking = not (opts.asyncOp or profiler._is_profiler_enabled)
        if blocking and self._channel.run(*barrier_request(self._timeout), 0, opts, opts):
            return self._finished
        return self._submit(Operation("barrier()", []), opts)
