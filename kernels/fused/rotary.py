"""Rotary position embedding, applied to the queries and keys within a fused projection."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from flashgpt.kernels import fused


def rotate(x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Turns the first `heads` of `(batch, seq, head, dim)`. Component `i` pairs with `i + dim / 2`.

    `cos` and `sin` are `(seq, dim / 2)` or `(batch, seq, dim / 2)`, and get no gradient.
    """
    return (FusedRotation.apply if fused.can_fuse(x) else plain_rotate)(x, cos, sin, heads)


def plain_rotate(x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    first, second = x[:, :, :heads].chunk(2, dim=-1)
    turned = torch.cat(turn_pairs(first, second, cos, sin), dim=-1)
    return torch.cat([turned.to(x.dtype), x[:, :, heads:]], dim=2)


def turn_pairs(first: Tensor, second: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return first * cos - second * sin, second * cos + first * sin


class FusedRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        from flashgpt.kernels.fused.rotary_kernel import turn

        ctx.save_for_backward(cos, sin)
        ctx.heads = heads
        return turn(x, cos, sin, heads, direction=1.0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        from flashgpt.kernels.fused.rotary_kernel import turn

        cos, sin = ctx.saved_tensors
        return turn(dy, cos, sin, ctx.heads, direction=-1.0), None, None, None
