"""Two products with a GELU between them. On Hopper, the GELU and its gradient never take a pass of their own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from flashgpt.kernels.fused import saves_memory, suits_hopper
from flashgpt.kernels.fused.linear import linear, parameter_gradients, trains_mixed
from flashgpt.kernels.runtime import follow_autocast


def gelu_mlp(
    x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None, approximate: str
) -> Tensor:
    """`approximate` is as in `F.gelu`."""
    (x,) = follow_autocast(x)
    run = FusedGeluMLP.apply if trains_mixed(x, up) and suits_hopper(up) else plain_gelu_mlp
    return run(x, up, up_bias, down, down_bias, approximate)


def plain_gelu_mlp(
    x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None, approximate: str
) -> Tensor:
    return linear(F.gelu(linear(x, up, up_bias), approximate=approximate), down, down_bias)


class FusedGeluMLP(torch.autograd.Function):
    """It keeps GELU's result and its slope or, to save memory, only its input, from which an epilogue makes both."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor,
        up_bias: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None,
        approximate: str,
    ) -> Tensor:
        from flashgpt.kernels.fused.mlp_kernel import gelu_of_product

        up, down = up.to(x.dtype), down.to(x.dtype)
        keep_both = not saves_memory(x)
        kept, hidden = gelu_of_product(x, up, up_bias, approximate, keep_slope=keep_both)
        ctx.save_for_backward(x, up, down, kept, hidden if keep_both else None)
        ctx.approximate = approximate
        return F.linear(hidden, down, None if down_bias is None else down_bias.to(x.dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        from flashgpt.kernels.fused.mlp_kernel import product_through_gelu, product_times_slope

        x, up, down, kept, hidden = ctx.saved_tensors
        if hidden is None:
            dinner, hidden = product_through_gelu(dy, down, kept, ctx.approximate)
        else:
            dinner = product_times_slope(dy, down, kept)
        down_gradients = parameter_gradients(hidden, dy, has_bias=ctx.needs_input_grad[4])
        del hidden
        up_gradients = parameter_gradients(x, dinner, has_bias=ctx.needs_input_grad[2])
        return dinner @ up, *up_gradients, *down_gradients, None
