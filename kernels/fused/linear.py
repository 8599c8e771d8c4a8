"""A product of 16-bit activations with fp32 weights, whose gradient leaves the tensor cores in fp32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from flashgpt.kernels import fused
from flashgpt.kernels.runtime import follow_autocast, needs_autograd


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, without autocast's pass that widens the weight's gradient."""
    (x,) = follow_autocast(x)
    return MixedLinear.apply(x, weight, bias) if trains_mixed(x, weight) else F.linear(x, weight, bias)


def product_dtype(x: Tensor) -> torch.dtype:
    """The type in which `x` would enter a matrix product."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if x.itemsize <= 4 and torch.is_autocast_enabled(device) else x.dtype


def trains_mixed(x: Tensor, weight: Tensor) -> bool:
    is_mixed = product_dtype(x).itemsize == 2 and weight.dtype == torch.float32
    return is_mixed and needs_autograd(weight) and fused.can_fuse(x)


def wide_product(a: Tensor, b: Tensor, out: Tensor | None = None, *, accumulate: bool = False) -> Tensor:
    """`a @ b` in fp32, whatever their type. With `accumulate`, it is added to `out`."""
    options: dict[str, Any] = {"out": out}
    if a.is_cuda and a.itemsize == 2:
        options["out_dtype"] = torch.float32
    else:
        a, b = a.float(), b.float()
    return torch.addmm(out, a, b, **options) if accumulate and out is not None else torch.mm(a, b, **options)


def parameter_gradients(x: Tensor, dy: Tensor, has_bias: bool) -> tuple[Tensor, Tensor | None]:
    x, dy = x.flatten(0, -2), dy.flatten(0, -2)
    return wide_product(dy.T, x), dy.sum(0, dtype=torch.float32) if has_bias else None


class MixedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight.to(x.dtype)
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, None if bias is None else bias.to(x.dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return dy @ weight, *parameter_gradients(x, dy, has_bias=ctx.needs_input_grad[2])
