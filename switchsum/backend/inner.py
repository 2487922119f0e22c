"""The half of the process group that hands collectives on to Gloo or NCCL."""

# The methods take all of their overloads' arguments in one signature.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from switchsum.backend.calls import (
    called_by_powersgd,
    describe,
    listed,
    nested,
    options_of,
    timeout_of,
)
from switchsum.backend.channel import Channel, Operation
from switchsum.backend.delegated import Delegated, Stage
from switchsum.backend.reductions import operation_name
from switchsum.backend.work import Transfer, Work


class InnerCollectives(dist.ProcessGroup):
    _channel: Channel
    _timeout: float
    _gloo: Any
    _nccl: Any

    def _submit(self, operation: Operation, opts: Any) -> Work:
        wait = not getattr(opts, "asyncOp", True) or called_by_powersgd()
        return self._channel.submit(operation, timeout_of(opts) or self._timeout, wait)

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

    def broadcast(self, tensors: Any, opts: Any = None, **named: Any) -> dist.Work:
        tensors, opts = (
            listed(tensors),
            options_of(c10d.BroadcastOptions, opts, "rootRank", **named),
        )
        return self._delegate(
            describe("broadcast", tensors, f"from {opts.rootRank}"),
            tensors[0],
            opts,
            lambda base: base.broadcast(tensors, opts),
            lambda stage: _later(self._gloo.broadcast, stage.writes(tensors), opts),
        )

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, **named: Any) -> dist.Work:
        tensors, opts = listed(tensors), options_of(c10d.ReduceOptions, opts, "rootRank", **named)
        if op is not None:
            opts.reduceOp = op
        return self._delegate(
            describe("reduce", tensors, operation_name(opts.reduceOp), f"to {opts.rootRank}"),
            tensors[0],
            opts,
            lambda base: base.reduce(tensors, opts),
            lambda stage: _later(self._gloo.reduce, stage.writes(tensors), opts),
        )

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, **named: Any) -> dist.Work:
        outputs, inputs = nested(outputs), listed(inputs)
        opts = options_of(c10d.AllgatherOptions, opts, "", **named)
        return self._delegate(
            describe("all_gather", outputs[0]),
            inputs[0],
            opts,
            lambda base: base.allgather(outputs, inputs, opts),
            lambda stage: _later(
                self._gloo.allgather, list(map(stage.writes, outputs)), stage.reads(inputs), opts
            ),
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        opts = options_of(c10d.AllgatherOptions, opts, "")

        def on_gloo(stage: Stage) -> Callable[[], dist.Work]:
            whole, part = stage.write(output).view(-1), stage.read(input).view(-1)
            parts = list(whole.view(self.size(), part.numel()))
            return _later(self._gloo.allgather, [parts], [part], opts)

        _require_parts("all_gather", output, input, self.size())
        return self._delegate(
            describe("all_gather", [input], "into one tensor"),
            input,
            opts,
            lambda base: base.all_gather_single(output, input, opts),
            on_gloo,
        )

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, **named: Any) -> dist.Work:
        outputs, inputs = nested(outputs), listed(inputs)
        opts = options_of(c10d.GatherOptions, opts, "rootRank", **named)
        return self._delegate(
            describe("gather", inputs, f"to {opts.rootRank}"),
            inputs[0],
            opts,
            lambda base: base.gather(outputs, inputs, opts),
            lambda stage: _later(
                self._gloo.gather, list(map(stage.writes, outputs)), stage.reads(inputs), opts
            ),
        )

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, **named: Any) -> dist.Work:
        outputs, inputs = listed(outputs), nested(inputs)
        opts = options_of(c10d.ScatterOptions, opts, "rootRank", **named)
        return self._delegate(
            describe("scatter", outputs, f"from {opts.rootRank}"),
            outputs[0],
            opts,
            lambda base: base.scatter(outputs, inputs, opts),
            lambda stage: _later(
                self._gloo.scatter, stage.writes(outputs), list(map(stage.reads, inputs)), opts
            ),
        )

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, **named: Any
    ) -> dist.Work:
        outputs, inputs = listed(outputs), nested(inputs)
        opts = options_of(c10d.ReduceScatterOptions, opts, "reduceOp", **named)
        return self._reduce_scatter(
            outputs[0], inputs[0], opts, lambda base: base.reduce_scatter(outputs, inputs, opts)
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        opts = options_of(c10d.ReduceScatterOptions, opts, "reduceOp")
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
            share = torch.split(whole, [p.numel() for p in parts])[self.rank()].view(mine.shape)
            stage.afterwards.append(lambda: mine.copy_(share))
            return start

        description = describe("reduce_scatter", parts, operation_name(opts.reduceOp))
        return self._delegate(description, output, opts, on_nccl, on_gloo)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, taken: list[int], given: list[int], opts: Any = None
    ) -> dist.Work:
        opts = options_of(c10d.AllToAllOptions, opts, "")
        return self._delegate(
            describe("all_to_all", [], str(input.dtype)[6:], "of one tensor"),
            input,
            opts,
            lambda base: base.all_to_all_single(output, input, taken, given, opts),
            lambda stage: _later(
                self._gloo.alltoall_base, stage.write(output), stage.read(input), taken, given, opts
            ),
        )

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        opts = options_of(c10d.AllToAllOptions, opts, "")
        return self._delegate(
            describe("all_to_all", [], str(inputs[0].dtype)[6:]),
            inputs[0],
            opts,
            lambda base: base.alltoall(outputs, inputs, opts),
            lambda stage: _later(
                self._gloo.alltoall, stage.writes(outputs), stage.reads(inputs), opts
            ),
        )

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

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
