"""Dropout, the residual sum and the norm after it: one pass over memory in each direction."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from flashgpt.kernels import fused
from flashgpt.kernels.backends.dropout import draw_seed
from flashgpt.kernels.fused.fold import Normed
from flashgpt.kernels.fused.linear import product_dtype, trains_mixed

FOLDING_ROWS = 8  # for each column; with fewer, folding's passes over the matrix cost more than its memory is worth


def add_and_norm(
    stream: Tensor,
    update: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    center: bool,
    dropout: float,
    *,
    may_fold: bool,
) -> tuple[Tensor, Normed]:
    """`stream + dropout(update)` in the stream's type, and its LayerNorm or, without `center`, its RMSNorm.

    With `may_fold`, applying the weight and the bias may be left to the linear layer that follows.
    """
    if may_fold and trains_mixed(stream, weight) and folding_pays(stream):
        stream, values = FusedAddAndNorm.apply(stream, update, None, None, eps, center, dropout)
        return stream, Normed(values, weight, bias)
    run = FusedAddAndNorm.apply if fused.can_fuse(stream) else plain_add_and_norm
    stream, values = run(stream, update, weight, bias, eps, center, dropout)
    return stream, Normed(values)


def folding_pays(stream: Tensor) -> bool:
    return fused.saves_memory(stream) and stream.numel() >= FOLDING_ROWS * stream.shape[-1] ** 2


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
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        center: bool,
        dropout: float,
    ) -> tuple[Tensor, Tensor]:
        from flashgpt.kernels.fused import norm_kernels

        seed = draw_seed(stream.device) if dropout else None
        total, normed = stream.new_empty(stream.shape), stream.new_empty(stream.shape, dtype=product_dtype(stream))
        moments = norm_kernels.forward(stream, update, weight, bias, total, normed, eps, center, seed, dropout)
        ctx.save_for_backward(normed if weight is None else total, weight, moments, seed)
        ctx.settings = update.dtype, bias is not None, center, dropout
        return total, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dtotal: Tensor, dnormed: Tensor) -> tuple[Tensor | None, ...]:
        from flashgpt.kernels.fused import norm_kernels

        return *norm_kernels.backward(dtotal, dnormed, *ctx.saved_tensors, *ctx.settings), None, None, None
