"""A scaled softmax over the last axis, for rows of any length."""

from typing import Any

from torch import Tensor

from flashgpt.kernels.checks import BOOLEANS, FLOATS, as_finite, check_broadcast, check_shape, check_tensor
from flashgpt.kernels.operators import define_operator
from flashgpt.kernels.runtime import require_triton


def scaled_softmax(x: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    """`softmax(scale * x)` over the last axis, computed in fp32, with autograd.

    `mask` is boolean, True where visible, and broadcasts to `x`. A row with nothing visible gives zeros.
    """
    _check_rows("x", x)
    if mask is not None:
        check_tensor("mask", mask, BOOLEANS, x.device)
        check_broadcast("mask", mask, x.shape)
    return _softmax(x, as_finite("scale", scale), mask)


def scaled_softmax_forward(x: Tensor, scale: float) -> Tensor:
    """`softmax(scale * x)` over the last axis, outside autograd."""
    _check_rows("x", x)
    return _softmax(x.detach(), as_finite("scale", scale), None)


def scaled_softmax_backward(dy: Tensor, y: Tensor, scale: float) -> Tensor:
    """The gradient of `x`, `scale * y * (dy - sum(y * dy))`, in a new tensor and outside autograd."""
    _check_rows("y", y)
    check_tensor("dy", dy, (y.dtype,), y.device)
    check_shape("dy", dy, "like y", y.shape)
    return _softmax_backward(dy.detach(), y.detach(), as_finite("scale", scale))


def _check_rows(name: str, x: Tensor) -> None:
    check_tensor(name, x, FLOATS[:3])
    if x.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, got a scalar")


def _forward(x: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    require_triton(x)
    from flashgpt.kernels.unfused import softmax_kernels

    return softmax_kernels.forward(x, scale, mask)


def _backward(dy: Tensor, y: Tensor, scale: float) -> Tensor:
    require_triton(y)
    from flashgpt.kernels.unfused import softmax_kernels

    return softmax_kernels.backward(dy, y, scale)


def _allocate(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    _, ctx.scale, _ = inputs


def _input_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
    return _softmax_backward(dy, *ctx.saved_tensors, ctx.scale), None, None


_softmax = define_operator(
    "scaled_softmax",
    "(Tensor x, float scale, Tensor? mask) -> Tensor",
    _forward,
    _allocate,
    operands=1,
    save=_save,
    backward=_input_gradients,
)
_softmax_backward = define_operator(
    "scaled_softmax_backward", "(Tensor dy, Tensor y, float scale) -> Tensor", _backward, _allocate, operands=2
)
