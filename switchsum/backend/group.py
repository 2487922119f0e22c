"""The process group: sends each collective to the agent, to Gloo or to NCCL."""

from __future__ import annotations

import atexit
import ctypes
import hashlib
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from switchsum.backend import NAME, reductions, rendezvous
from switchsum.backend.channel import Channel, Operation
from switchsum.backend.delegated import Delegated, Stage
from switchsum.backend.reductions import operation_name
from switchsum.backend.work import Transfer, Work

_EXIT_SECONDS = 2.0  # for collectives that are still pending when the script ends
_LONGEST_DESCRIPTION = 200


def _describe(name: str, tensors: Iterable[Tensor], *details: object) -> str:
    """What every rank must agree on, such as "all_reduce(float32[1000], SUM)"."""
    shown = [
        f"{'sparse ' * t.is_sparse}{str(t.dtype)[6:]}[{t.numel()}]{' on a GPU' * t.is_cuda}"
        for t in tensors
    ]
    text = ", ".join([*shown, *map(str, details)])
    if len(text) > _LONGEST_DESCRIPTION:
        text = f"{text[:_LONGEST_DESCRIPTION]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return f"{name}({text})"


def _options(kind: Any, given: Any, field: str, **named: Any) -> Any:
    """Torch's own code also calls with a bare operation or root in place of the options."""
    if isinstance(given, kind):
        return given
    options = kind()
    for value in given, named.get("op"), named.get("root"):
        if value is not None:
            setattr(options, field, value)
    if named.get("timeout") is not None:
        options.timeout = named["timeout"]
    return options


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _nested(tensors: list[Any]) -> list[list[Tensor]]:
    return [tensors] if tensors and isinstance(tensors[0], Tensor) else tensors


def _called_by_powersgd() -> bool:
    """That hook starts collectives from futures' callbacks. Their order, among the next bucket's,
    is the same on all ranks only if each future is complete before the hook goes on."""
    module = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")
    frame: Any = sys._getframe(2)
    for _ in range(4):
        if module is None or frame is None:
            break
        if frame.f_globals is module.__dict__:
            return True
        frame = frame.f_back
    return False


def _needs_native_future(tensor: Tensor) -> bool:
    """DDP's float16 hook in C++ refuses a future that was made in Python."""
    if tensor.dtype != torch.float16 or not tensor.is_cpu or not tensor.is_contiguous():
        return False
    caller = sys._getframe(1).f_back
    return caller is None or caller.f_code.co_name not in ("all_reduce", "allreduce_coalesced")


class ProcessGroupSwitchsum(dist.ProcessGroup):
    """After a collective has failed, every later one raises the same cause."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, labels: list[int]
    ) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]
        self._timeout = timeout.total_seconds()
        self._store = store = rendezvous.fresh_store(store, size)
        connection = rendezvous.join(store, rank, labels, timeout)
        self._channel = Channel(connection, rendezvous.await_ready(connection))
        atexit.register(self._leave)

        # Whatever torch dispatches in C++, past these methods, goes straight to the inner groups.
        kinds = dist.ProcessGroup.BackendType
        self._gloo: Any = c10d.ProcessGroupGloo(
            dist.PrefixStore("gloo", store), rank, size, timeout
        )
        self._register_backend(torch.device("cpu"), kinds.GLOO, self._gloo)
        self._set_default_backend(kinds.GLOO)
        self._nccl: Any = None
        if torch.cuda.is_available() and dist.is_nccl_available():
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._nccl = c10d.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, options)
            self._register_backend(torch.device("cuda"), kinds.NCCL, self._nccl)

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()
        super().set_timeout(timeout)

    def shutdown(self) -> None:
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

    def _submit(self, operation: Operation, opts: Any) -> Work:
        timeout = opts.timeout.total_seconds() if opts is not None else 0
        wait = not getattr(opts, "asyncOp", True) or _called_by_powersgd()
        return self._channel.submit(operation, timeout if timeout > 0 else self._timeout, wait)

    def _delegate(
        self,
        description: str,
        sample: Tensor,
        opts: Any,
        on_nccl: Callable[[Any], dist.Work],
        on_gloo: Callable[[Stage], Callable[[], dist.Work]],
    ) -> dist.Work:
        """`on_gloo` stages the tensors now, and returns what starts the collective."""
        if sample.is_cuda and self._nccl is not None and not sample.is_sparse:
            # NCCL must be queued on the caller's stream at once, so the ranks compare beside it.
            self._submit(Operation(description, []), None)
            return on_nccl(super())
        stage = Stage()
        return self._submit(Delegated(description, stage, on_gloo(stage)), opts)

    def _gloo_allreduce(
        self, stage: Stage, dense: list[Tensor], op: Any
    ) -> Callable[[], dist.Work]:
        options = c10d.AllreduceOptions()
        options.reduceOp = op
        if operation_name(op) == "AVG" and dense[0].is_floating_point():
            options.reduceOp = dist.ReduceOp(dist.ReduceOp.SUM)
            stage.afterwards.append(lambda: [t.div_(self.size()) for t in dense])
        return lambda: self._gloo.allreduce(dense, options)

    # ---- Through the agent ----

    def allreduce(self, tensors: Any, opts: Any = None, **named: Any) -> dist.Work:  # type: ignore[override]
        tensors, opts = _listed(tensors), _options(c10d.AllreduceOptions, opts, "reduceOp", **named)
        op = operation_name(opts.reduceOp)
        description = _describe("all_reduce", tensors, op)
        if len(tensors) == 1 and (operation := reductions.choose(tensors[0], op, description)):
            if self.size() == 1:
                operation.work.finish()
                return operation.work
            return self._submit(operation, opts)
        if op == "SUM" and _needs_native_future(tensors[0]):
            self._channel.submit(Operation(description, []), self._timeout, wait=True).wait()
            return self._gloo.allreduce(tensors, opts)
        return self._delegate(
            description,
            tensors[0],
            opts,
            lambda base: base.allreduce(tensors, opts),
            lambda stage: self._gloo_allreduce(stage, stage.writes(tensors), opts.reduceOp),
        )

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        options = c10d.AllreduceOptions()
        if opts is not None:
            options.reduceOp, options.timeout = opts.reduceOp, opts.timeout
        return self._all_of([self.allreduce([tensor], options) for tensor in tensors], tensors)

    def barrier(self, opts: Any = None, **named: Any) -> dist.Work:  # type: ignore[override]
        if isinstance(opts, timedelta):
            opts, named = None, {"timeout": opts}
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.current_stream().synchronize()
        return self._submit(
            Operation("barrier()", []), _options(c10d.BarrierOptions, opts, "", **named)
        )

    @staticmethod
    def _all_of(works: list[dist.Work], outputs: list[Tensor]) -> dist.Work:
        def finish(collected: torch.futures.Future[Any]) -> None:
            try:
                collected.wait()
            except RuntimeError as error:
                whole.finish(error)
            else:
                whole.finish()

        whole = Work(list(outputs))
        torch.futures.collect_all([work.get_future() for work in works]).add_done_callback(finish)
        return whole

    # ---- Through Gloo or NCCL ----

    def broadcast(self, tensors: Any, opts: Any = None, **named: Any) -> dist.Work:  # type: ignore[override]
        tensors, opts = _listed(tensors), _options(c10d.BroadcastOptions, opts, "rootRank", **named)
        return self._delegate(
            _describe("broadcast", tensors, f"from {opts.rootRank}"),
            tensors[0],
            opts,
            lambda base: base.broadcast(tensors, opts),
            lambda stage: _later(self._gloo.broadcast, stage.writes(tensors), opts),
        )

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, **named: Any) -> dist.Work:  # type: ignore[override]
        tensors, opts = _listed(tensors), _options(c10d.ReduceOptions, opts, "rootRank", **named)
        if op is not None:
            opts.reduceOp = op
        return self._delegate(
            _describe("reduce", tensors, operation_name(opts.reduceOp), f"to {opts.rootRank}"),
            tensors[0],
            opts,
            lambda base: base.reduce(tensors, opts),
            lambda stage: _later(self._gloo.reduce, stage.writes(tensors), opts),
        )

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, **named: Any) -> dist.Work:  # type: ignore[override]
        outputs, inputs = _nested(outputs), _listed(inputs)
        opts = _options(c10d.AllgatherOptions, opts, "", **named)
        return self._delegate(
            _describe("all_gather", outputs[0]),
            inputs[0],
            opts,
            lambda base: base.allgather(outputs, inputs, opts),
            lambda stage: _later(
                self._gloo.allgather, list(map(stage.writes, outputs)), stage.reads(inputs), opts
            ),
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        opts = _options(c10d.AllgatherOptions, opts, "")

        def on_gloo(stage: Stage) -> Callable[[], dist.Work]:
            whole, part = stage.write(output).view(-1), stage.read(input).view(-1)
            parts = list(whole.view(self.size(), part.numel()))
            return _later(self._gloo.allgather, [parts], [part], opts)

        _require_parts("all_gather", output, input, self.size())
        return self._delegate(
            _describe("all_gather", [input], "into one tensor"),
            input,
            opts,
            lambda base: base.all_gather_single(output, input, opts),
            on_gloo,
        )

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, **named: Any) -> dist.Work:  # type: ignore[override]
        outputs, inputs = _nested(outputs), _listed(inputs)
        opts = _options(c10d.GatherOptions, opts, "rootRank", **named)
        return self._delegate(
            _describe("gather", inputs, f"to {opts.rootRank}"),
            inputs[0],
            opts,
            lambda base: base.gather(outputs, inputs, opts),
            lambda stage: _later(
                self._gloo.gather, list(map(stage.writes, outputs)), stage.reads(inputs), opts
            ),
        )

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, **named: Any) -> dist.Work:  # type: ignore[override]
        outputs, inputs = _listed(outputs), _nested(inputs)
        opts = _options(c10d.ScatterOptions, opts, "rootRank", **named)
        return self._delegate(
            _describe("scatter", outputs, f"from {opts.rootRank}"),
            outputs[0],
            opts,
            lambda base: base.scatter(outputs, inputs, opts),
            lambda stage: _later(
                self._gloo.scatter, stage.writes(outputs), list(map(stage.reads, inputs)), opts
            ),
        )

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, **named: Any
    ) -> dist.Work:  # type: ignore[override]
        outputs, inputs = _listed(outputs), _nested(inputs)
        opts = _options(c10d.ReduceScatterOptions, opts, "reduceOp", **named)
        return self._reduce_scatter(
            outputs[0], inputs[0], opts, lambda base: base.reduce_scatter(outputs, inputs, opts)
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:  # type: ignore[override]
        opts = _options(c10d.ReduceScatterOptions, opts, "reduceOp")
        _require_parts("reduce_scatter", input, output, self.size())
        parts = list(input.reshape(self.size(), output.numel()))
        return self._reduce_scatter(
            output, parts, opts, lambda base: base.reduce_scatter_single(output, input, opts)
        )

    def _reduce_scatter(
        self, output: Tensor, parts: list[Tensor], opts: Any, on_nccl: Callable[[Any], dist.Work]
    ) -> dist.Work:
        # Gloo's own does the same, but behind a work that cannot be waited on with a timeout.
        def on_gloo(stage: Stage) -> Callable[[], dist.Work]:
            whole, mine = torch.cat([stage.read(p).view(-1) for p in parts]), stage.write(output)
            start = self._gloo_allreduce(stage, [whole], opts.reduceOp)
            share = whole.split([part.numel() for part in parts])[self.rank()].view(mine.shape)
            stage.afterwards.append(lambda: mine.copy_(share))
            return start

        description = _describe("reduce_scatter", parts, operation_name(opts.reduceOp))
        return self._delegate(description, output, opts, on_nccl, on_gloo)

    def all_to_all_single(  # type: ignore[override]
        self, output: Tensor, input: Tensor, taken: list[int], given: list[int], opts: Any = None
    ) -> dist.Work:
        opts = _options(c10d.AllToAllOptions, opts, "")
        return self._delegate(
            _describe("all_to_all", [], str(input.dtype)[6:], "of one tensor"),
            input,
            opts,
            lambda base: base.all_to_all_single(output, input, taken, given, opts),
            lambda stage: _later(
                self._gloo.alltoall_base, stage.write(output), stage.read(input), taken, given, opts
            ),
        )

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        opts = _options(c10d.AllToAllOptions, opts, "")
        return self._delegate(
            _describe("all_to_all", [], str(inputs[0].dtype)[6:]),
            inputs[0],
            opts,
            lambda base: base.alltoall(outputs, inputs, opts),
            lambda stage: _later(
                self._gloo.alltoall, stage.writes(outputs), stage.reads(inputs), opts
            ),
        )

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    # ---- Between two ranks ----

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        if tensors[0].is_cuda:
            return super().send(tensors, dstRank, tag)
        return self._transfer(lambda stage: self._gloo.send(stage.reads(tensors), dstRank, tag))

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> dist.Work:
        if tensors[0].is_cuda:
            return super().recv(tensors, srcRank, tag)
        return self._transfer(lambda stage: self._gloo.recv(stage.writes(tensors), srcRank, tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self._transfer(lambda stage: self._gloo.recv_anysource(stage.writes(tensors), tag))

    def _transfer(self, start: Callable[[Stage], dist.Work]) -> dist.Work:
        stage = Stage()
        try:
            return Transfer(start(stage), stage.finish, self._channel.explain)
        except RuntimeError as error:
            raise self._channel.explain(error) from None


def _later(function: Callable[..., dist.Work], *arguments: Any) -> Callable[[], dist.Work]:
    return lambda: function(*arguments)


def _require_parts(name: str, whole: Tensor, part: Tensor, size: int) -> None:
    if whole.numel() != size * part.numel() or whole.dtype != part.dtype:
        raise ValueError(
            f"{name} over {size} ranks needs a whole of {size} parts of one type, "
            f"not {whole.dtype}[{whole.numel()}] and {part.dtype}[{part.numel()}]"
        )
