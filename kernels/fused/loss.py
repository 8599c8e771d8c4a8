"""The output projection and its cross-entropy, a chunk of rows at a time, so that the whole logits never exist."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from flashgpt.kernels import fused
from flashgpt.kernels.fused.linear import wide_product
from flashgpt.kernels.fused.loss_chunk import Chunk
from flashgpt.kernels.runtime import follow_autocast, needs_autograd

NO_TARGET = -100  # a target that is left out of the loss
VOCAB_MULTIPLE = 64  # an odd vocabulary would keep all three products off the fast kernels
CHUNK_LOGITS = 2**28  # the most at once
LARGE_VOCAB = 2048  # below it, a pass over the logits costs less than the two over `x` that would replace it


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
        vocab, width = weight.shape
        padded = x.new_empty((vocab + -vocab % VOCAB_MULTIPLE, width))
        padded[:vocab] = weight
        padded[vocab:].zero_()
        if x.dtype == torch.bfloat16 and vocab >= LARGE_VOCAB and fused.suits_hopper(padded):
            from flashgpt.kernels.fused.loss_hopper import differentiate_logits
        else:
            from flashgpt.kernels.fused.loss_portable import differentiate_logits

        x, targets = x.contiguous(), targets.contiguous()
        losses, factors = (x.new_empty(len(x), dtype=torch.float32) for _ in range(2))
        if differentiate:
            dx, dweight = (torch.empty_like(like, dtype=torch.float32) for like in (x, padded))
            ctx.save_for_backward(dx, factors, dweight[:vocab])
            ctx.dtype = x.dtype

        size = 1 << (max(1, CHUNK_LOGITS // len(padded)).bit_length() - 1)
        room = x.new_empty((min(size, len(x)), len(padded)))
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            chunk = Chunk(x[rows], targets[rows], room[: len(x) - start], losses[rows], factors[rows])
            scaled_x = differentiate_logits(chunk, padded, vocab)
            if differentiate:
                wide_product(chunk.room, padded, dx[rows])
                wide_product(chunk.room.T, scaled_x, dweight, accumulate=start > 0)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        dx, factors, dweight = ctx.saved_tensors
        rounded = torch.mul(dx, (factors * dloss)[:, None], out=torch.empty_like(dx, dtype=ctx.dtype))
        return rounded, dweight * dloss, None, None
