"""Layers whose weights are stored in blocks. Saved or copied, they are the plain ones again."""

# mypy: disable-error-code="no-untyped-call, override"

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from switchsum import compat
from switchsum.masking import operators
from switchsum.masking.weights import MaskedWeight

_PROJECTIONS = "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def _transposed_linear() -> Any:
    """Transformers' `Conv1D`, if that is loaded: a linear layer that stores inputs by outputs."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_transposed(layer: nn.Module) -> bool:
    return isinstance(layer, _transposed_linear() or ())


def maskable(layer: nn.Module) -> list[str]:
    """The names of the layer's weights that masking knows how to handle."""
    if isinstance(layer, nn.MultiheadAttention):
        own = compat.own_parameters(layer)
        return [name for name in _PROJECTIONS if name not in own or own[name] is not None]
    return ["weight"] * (isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) or is_transposed(layer))


class Masked(nn.Module):
    """A masked weight's parameter holds its blocks. The attribute is the plain, masked weight."""

    masked_weights: dict[str, MaskedWeight]
    plain_class: type[nn.Module]  # what it was

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy is a plain layer, since nothing would keep its blocks in this one's order."""
        state = {k: v for k, v in self.__getstate__().items() if k not in Masked.__annotations__}
        parameters = dict(compat.own_parameters(self))
        for name, weight in self.masked_weights.items():
            parameters[name] = nn.Parameter(weight.plain_weight(), weight.stored.requires_grad)
        return object.__new__, (self.plain_class,), compat.with_parameters(state, parameters)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self.masked_weights.items():
            destination[prefix + name] = weight.plain_weight()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Masked blocks are saved as zeros, so the strongest blocks are the mask again."""
        metadata, *_, errors = rest
        for name, weight in self.masked_weights.items():
            if not isinstance(saved := state.get(key := prefix + name), Tensor):
                continue
            tiling = weight.tiling
            if metadata.get("assign_to_params_buffers") or saved.shape != tiling.shape:
                errors.append(
                    f"{key} is masked, so it needs the shape {list(tiling.shape)} and "
                    f"assign=False; the checkpoint has {list(saved.shape)}"
                )
                return
            used = int(tiling.cut(saved).flatten(1).any(1).sum())
            if weight.layout().kept < tiling.count or (
                0 < used <= weight.budget and not weight.plain
            ):
                weight.mask_when_needed()
            state[key] = weight.layout().pack(saved)
        super()._load_from_state_dict(state, prefix, *rest)


class MaskedLinear(Masked):
    def forward(self: Any, *given: Tensor, **named: Tensor) -> Any:
        weight, inputs = self.masked_weights["weight"], [*given, *named.values()]
        tiling, dtype, input = weight.tiling, weight.stored.dtype, inputs[0]
        usable = input.layout == torch.strided and input.shape[-1:] == (tiling.inputs,)
        if torch.is_autocast_enabled(device := input.device.type) and dtype != torch.float64:
            input = input.to(dtype := torch.get_autocast_dtype(device))
        # A compiled graph serves every mask, so it cannot ask how many blocks are kept.
        dense = (
            weight.plain if torch.compiler.is_compiling() else weight.packing().kept == tiling.count
        )
        if dense or not usable or input.dtype != dtype or len(inputs) > 1:
            return self.plain_class.forward(self, *given, **named)  # which says what is wrong
        output = operators.product(input.reshape(-1, tiling.inputs), weight)
        if self.bias is not None:
            output = output.add_(self.bias)
        return output.view(*input.shape[:-1], tiling.outputs)


@functools.cache
def _masked_class(plain: type[nn.Module], names: tuple[str, ...]) -> type[Masked]:
    def attribute(name: str) -> property:
        return property(lambda layer: operators.unpacked(layer.masked_weights[name]))

    products = nn.Linear.forward, getattr(_transposed_linear(), "forward", None)
    base = MaskedLinear if plain.forward in products else Masked
    return type(f"Masked{plain.__name__}", (base, plain), {name: attribute(name) for name in names})


def convert(layer: Any, weights: dict[str, MaskedWeight]) -> None:
    """Change a layer in place."""
    layer.masked_weights, layer.plain_class = weights, layer.__class__
    layer.__class__ = _masked_class(layer.__class__, tuple(weights))
    _follow_ddp()


def masked_weights(module: nn.Module) -> list[MaskedWeight]:
    layers = (layer for layer in module.modules() if isinstance(layer, Masked))
    return [weight for layer in layers for weight in layer.masked_weights.values()]


@functools.cache
def _follow_ddp() -> None:
    """When DDP copies one rank's blocks to the others, their order has to go first."""

    def copy_states(
        original: Callable[..., None],
        module: nn.Module,
        process_group: Any,
        broadcast_bucket_size: int,
        src: int,
        *more: Any,
        **named: Any,
    ) -> None:
        if weights := masked_weights(module):
            records = [weight.record() for weight in weights]
            flat = torch.cat(records).to(weights[0].stored.device)
            torch.distributed.broadcast(flat, group=process_group, group_src=src)
            for weight, record in zip(weights, flat.split([*map(len, records)]), strict=True):
                weight.adopt(record)
        original(module, process_group, broadcast_bucket_size, src, *more, **named)

    compat.intercept(compat.COPY_MODULE_STATES, copy_states)
