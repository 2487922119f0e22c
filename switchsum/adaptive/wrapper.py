"""The module that takes DistributedDataParallel's place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from switchsum import compat
from switchsum.adaptive.modes import ModeController
from switchsum.adaptive.steps import held_by
from switchsum.backend.group import ProcessGroupSwitchsum


class AdaptiveDataParallel(nn.Module):
    """Trains as DDP does while the job holds leases, and by gossip while it holds none.

    With `fallback="peer"` it stays synchronous, and sums between the hosts. The keywords after
    that are DDP's. A rank that dies raises `DistBackendError` on the others, on any path; their
    weights stay fit for a checkpoint.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        fallback: Literal["gossip", "peer"] = "gossip",
        *,
        process_group: dist.ProcessGroup | None = None,
        find_unused_parameters: bool = False,
        bucket_cap_mb: int | None = None,
    ) -> None:
        super().__init__()
        group = process_group or (dist.group.WORLD if dist.is_initialized() else None)
        _check(module, optimizer, fallback, group)
        self.module = module
        ddp = DistributedDataParallel(
            module,
            process_group=group,
            find_unused_parameters=find_unused_parameters,
            bucket_cap_mb=bucket_cap_mb,
        )
        compat.stop_buffer_broadcasts(ddp)  # ModeController copies them, from a rank that has data
        self.__dict__["_ddp"] = ddp  # as a submodule it would list every weight twice
        self._modes = ModeController(ddp, optimizer, fallback)
        self.register_load_state_dict_pre_hook(_accept_bare_names)  # type: ignore[no-untyped-call]

    _ddp: DistributedDataParallel

    @property
    def path(self) -> str:
        """The path of the current step: "switch", "peer" or "gossip"."""
        return "gossip" if self._modes.gossiping else self._modes.group.counters.path

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.module(*inputs, **keywords)
        self._begin_pass()
        return (self.module if self._modes.gossiping else self._ddp)(*inputs, **keywords)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin_pass(self) -> None:
        self._modes.before_forward()
        self._modes.steps.syncing = self._ddp.require_backward_grad_sync

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Accumulate gradients without summing them, as with DDP."""
        return self._ddp.no_sync()

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Lets ranks take different numbers of steps. On leaving it, all hold the same model.

        An exception passes through at once, without waiting for the other ranks.
        """
        yield
        self._modes.finish()

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        """The bare module's, without a prefix."""
        return self.module.state_dict(*arguments, **keywords)


def _accept_bare_names(
    wrapper: AdaptiveDataParallel, state: dict[str, Any], prefix: str, *_: object
) -> None:
    names = [name.removeprefix(prefix) for name in state if name.startswith(prefix)]
    if not set(names).isdisjoint(wrapper.module.state_dict()):
        state.update({f"{prefix}module.{name}": state.pop(prefix + name) for name in names})


def _check(module: object, optimizer: object, fallback: object, group: object) -> None:
    if not isinstance(module, nn.Module) or isinstance(module, DistributedDataParallel):
        raise TypeError(
            f"AdaptiveDataParallel takes the bare module, not a {type(module).__name__}"
        )
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"the optimizer must be a torch Optimizer, not {type(optimizer).__name__}")
    if fallback not in ("gossip", "peer"):
        raise ValueError(f"fallback is {fallback!r}; choose 'gossip' or 'peer'")
    if not isinstance(group, ProcessGroupSwitchsum):
        raise RuntimeError(
            'AdaptiveDataParallel needs dist.init_process_group("switchsum") first, or any '
            "backend's name with SWITCHSUM_ENABLE=1"
        )
    if held_by(optimizer).isdisjoint(map(id, module.parameters())):
        raise ValueError("the optimizer holds none of the module's parameters")
    for name, layer in module.named_modules():
        if isinstance(layer, nn.SyncBatchNorm) and fallback == "gossip":
            raise ValueError(
                f"{name} is a SyncBatchNorm, which would make ranks wait for each other during "
                "gossip; use BatchNorm, or fallback='peer'"
            )
