"""The output projection and its cross-entropy, a chunk of rows at a time, so that the whole logits never exist."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from flashgpt.kernels import fused
from flashgpt.kernels.fused.linear import wide_product
from flashgpt.kernels.runtime import follow_autocast, needs_autograd

NO_TARGET = -100  # a target that is left out of the loss
VOCAB_MULTIPLE = 64  # an odd vocabulary would keep all three products off the fast kernels
CHUNK_LOGITS = 2**28  # the most at once


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The summed cross-entropy of the logits `x @ weight.T`, in fp32 or better. `targets` has one for each row."""
    x, targets = x.flatten(0, -2), targets.flatten()
    if not fused.can_fuse(x):
        return plain_linear_cross_entropy(x, weight, targets)
    return ChunkedCrossEntropy.apply(*follow_autocast(x), weight, targets, needs_autograd(x, weight))


def plain_linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits = F.linear(x, weight).to(torch.promote_types(weight.dtype, torch.float32))
    return F.cross_entropy(logits, targets, ignore_index=NO_TARGET, reduction="sum")


class ChunkedCrossEntropy(torch.autograd.Function):
    """The loss is a scalar, so its gradients are known up to a factor while a chunk's logits are still at hand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, differentiate: bool) -> Tensor:
        from flashgpt.kernels.fused.loss_kernel import cross_entropy

        vocab, width = weight.shape
        padded = x.new_empty((vocab + -vocab % VOCAB_MULTIPLE, width))
        padded[:vocab] = weight
        padded[vocab:].zero_()
        losses = x.new_empty(len(x), dtype=torch.float32)
        if differentiate:
            dx, dweight = (torch.empty_like(like, dtype=torch.float32) for like in (x, padded))
            ctx.save_for_backward(dx, dweight[:vocab])
            ctx.dtype = x.dtype

        size = 1 << (max(1, CHUNK_LOGITS // len(padded)).bit_length() - 1)
        room = x.new_empty((min(size, len(x)), len(padded)))
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            logits = torch.mm(x[rows], padded.T, out=room[: len(x) - start])
            cross_entropy(logits, targets[rows].contiguous(), losses[rows], vocab, differentiate)
            if differentiate:
                wide_product(logits, padded, dx[rows])
                wide_product(logits.T, x[rows], dweight, accumulate=start > 0)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = ctx.saved_tensors
        return torch.mul(dx, dloss, out=torch.empty_like(dx, dtype=ctx.dtype)), dweight * dloss, None, None
