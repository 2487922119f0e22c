"""A masked weight's two uses, for autograd and for `torch.compile`.

To the compiler they are opaque operators, which look the mask up when they run. So a new mask
compiles nothing anew. Eager code skips that detour through torch's dispatcher.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from switchsum.masking import kernel
from switchsum.masking.weights import MaskedWeight


def product(inputs: Tensor, weight: MaskedWeight) -> Tensor:
    """inputs @ weight.T, for [samples, features]."""
    outputs: Tensor
    if torch.compiler.is_compiling():
        outputs = _product(inputs, weight.stored, weight.handle, weight.tiling.outputs)
    else:
        layout = weight.packing(), weight.masked_backward
        outputs = _Product.apply(inputs, weight.stored, *layout)  # type: ignore[no-untyped-call]
    return outputs


def unpacked(weight: MaskedWeight) -> Tensor:
    """The plain, masked weight, for layers that need one."""
    plain: Tensor
    if weight.plain:
        plain = weight.stored.view(weight.tiling.shape)
    elif torch.compiler.is_compiling():
        plain = _unpack(weight.stored, weight.handle, list(weight.tiling.shape))
    else:
        layout = weight.packing(), weight.masked_backward
        plain = _Unpack.apply(weight.stored, *layout)  # type: ignore[no-untyped-call]
    return plain


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, stored: Tensor, packing: Any, masked: bool) -> Tensor:
        ctx.save_for_backward(inputs, stored)
        ctx.layout = packing, masked
        return kernel.product(inputs, stored, packing)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, stored), (packing, masked) = ctx.saved_tensors, ctx.layout
        needed = ctx.needs_input_grad
        gradients = kernel.product_gradients(upstream, inputs, stored, packing, masked, needed)
        return *gradients, None, None


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stored: Tensor, packing: Any, masked: bool) -> Any:
        ctx.layout = packing, masked
        return packing.unpack(stored, masked=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return kernel.weight_gradient(upstream, *ctx.layout), None, None


def _weight(handle: Tensor) -> MaskedWeight:
    return MaskedWeight.by_handle[int(handle)]


@torch.library.custom_op("switchsum::product", mutates_args=())
def _product(inputs: Tensor, stored: Tensor, handle: Tensor, outputs: int) -> Tensor:
    return kernel.product(inputs, stored, _weight(handle).packing())


@torch.library.custom_op("switchsum::product_gradients", mutates_args=())
def _product_gradients(
    upstream: Tensor, inputs: Tensor, stored: Tensor, handle: Tensor, needed: list[bool]
) -> tuple[Tensor, Tensor]:
    weight = _weight(handle)
    of_inputs, of_stored = kernel.product_gradients(
        upstream, inputs, stored, weight.packing(), weight.masked_backward, needed
    )
    return (
        inputs.new_empty(0) if of_inputs is None else of_inputs,
        stored.new_empty(0) if of_stored is None else of_stored.to(stored.dtype),
    )


@torch.library.custom_op("switchsum::unpack", mutates_args=())
def _unpack(stored: Tensor, handle: Tensor, shape: list[int]) -> Tensor:
    return _weight(handle).packing().unpack(stored, masked=True)


@torch.library.custom_op("switchsum::weight_gradient", mutates_args=())
def _weight_gradient(upstream: Tensor, handle: Tensor, shape: list[int]) -> Tensor:
    weight = _weight(handle)
    return kernel.weight_gradient(upstream, weight.packing(), weight.masked_backward)


_product.register_fake(lambda inputs, _, __, outputs: inputs.new_empty(inputs.shape[0], outputs))
_product_gradients.register_fake(
    lambda _, inputs, stored, __, needed: (
        inputs.new_empty(inputs.shape if needed[0] else 0),
        stored.new_empty(stored.shape if needed[1] else 0),
    )
)
for _operator in _unpack, _weight_gradient:
    _operator.register_fake(lambda tensor, _, shape: tensor.new_empty(shape))


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _through_product(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    needed = list(ctx.needs_input_grad[:2])
    gradients = _product_gradients(upstream, *ctx.saved_tensors, needed)
    return (
        *(each if need else None for each, need in zip(gradients, needed, strict=True)),
        None,
        None,
    )


def _keep_handle(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.shape = list(inputs[0].shape)


def _through_unpack(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return _weight_gradient(upstream, *ctx.saved_tensors, ctx.shape), None, None


_product.register_autograd(_through_product, setup_context=_keep_operands)
_unpack.register_autograd(_through_unpack, setup_context=_keep_handle)
