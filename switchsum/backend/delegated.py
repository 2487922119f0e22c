"""Collectives that Gloo carries.

The ranks first compare what they called, through their agents. Gloo alone aborts the
process on a mismatch, or returns garbage, and cannot say which rank it is waiting for.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from switchsum.backend.channel import Channel, Operation
from switchsum.backend.tensors import write_back

_LOOK_UP = timedelta(milliseconds=100)


class Stage:
    """Dense stand-ins in main memory for a collective's tensors: Gloo misreads strided ones."""

    def __init__(self) -> None:
        self.outputs: list[torch.Tensor] = []
        self.afterwards: list[Callable[[], object]] = []
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided:
            return tensor
        return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()

    def write(self, tensor: torch.Tensor) -> torch.Tensor:
        self.outputs.append(tensor)
        dense = self.read(tensor)
        if dense is not tensor and dense.data_ptr() != tensor.data_ptr():
            self._pairs.append((tensor, dense))
        return dense

    def reads(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(map(self.read, tensors))

    def writes(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(map(self.write, tensors))

    def finish(self) -> None:
        with torch.inference_mode():
            for step in self.afterwards:
                step()
        for tensor, dense in self._pairs:
            write_back(tensor, dense)


class Delegated(Operation):
    in_background = True  # so that Gloo gets them in the order in which the ranks compared them

    def __init__(self, description: str, stage: Stage, start: Callable[[], dist.Work]) -> None:
        super().__init__(description, stage.outputs)
        self._stage, self._start = stage, start
        self._inference = torch.is_inference_mode_enabled()

    def finish(self, channel: Channel) -> None:
        with torch.inference_mode(self._inference):
            work = self._start()
        while not work.is_completed():
            try:
                work.wait(_LOOK_UP)
            except RuntimeError:
                if not work.is_completed():
                    channel.watch()
        try:
            work.wait()
        except RuntimeError as error:
            raise channel.explain(error) from None
        self._stage.finish()
