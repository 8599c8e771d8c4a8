"""Dropout, the residual sum and the norm after it: one pass over memory in each direction."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from flashgpt.kernels import fused
from flashgpt.kernels.backends.dropout import draw_seed
from flashgpt.kernels.fused.linear import product_dtype


def add_and_norm(
    stream: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool, dropout: float
) -> tuple[Tensor, Tensor]:
    """`stream + dropout(update)` in the stream's type, and its LayerNorm or, without `center`, its RMSNorm."""
    run = FusedAddAndNorm.apply if fused.can_fuse(stream) else plain_add_and_norm
    return run(stream, update, weight, bias, eps, center, dropout)


def plain_add_and_norm(
    stream: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool, dropout: float
) -> tuple[Tensor, Tensor]:
    stream = stream + F.dropout(update, dropout)
    x = stream.to(weight.dtype)
    normed = F.layer_norm(x, weight.shape, weight, bias, eps) if center else F.rms_norm(x, [len(weight)], weight, eps)
    return stream, normed


class FusedAddAndNorm(torch.autograd.Function):
    """The norm comes out in autocast's type, ready for the product that follows. The dropout mask is never stored."""

    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        update: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        center: bool,
        dropout: float,
    ) -> tuple[Tensor, Tensor]:
        from flashgpt.kernels.fused import norm_kernels

        seed = draw_seed(stream.device) if dropout else None
        total, normed = stream.new_empty(stream.shape), stream.new_empty(stream.shape, dtype=product_dtype(stream))
        moments = norm_kernels.forward(stream, update, weight, bias, total, normed, eps, center, seed, dropout)
        ctx.save_for_backward(total, weight, moments, seed)
        ctx.settings = update.dtype, bias is not None, center, dropout
        return total, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dtotal: Tensor, dnormed: Tensor) -> tuple[Tensor | None, ...]:
        from flashgpt.kernels.fused import norm_kernels

        return *norm_kernels.backward(dtotal, dnormed, *ctx.saved_tensors, *ctx.settings), None, None, None
