"""A norm's gain and shift, moved into the matrix that follows it.

The norm and the product then need the same tensor for their backward passes, where each would keep one of its own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from flashgpt.kernels.runtime import without_autocast


class Normed(NamedTuple):
    """Stands for `values * gain + shift`. With no gain, `values` is the whole result."""

    values: Tensor
    gain: Tensor | None = None
    shift: Tensor | None = None

    def operands(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input, weight and bias of a linear layer that gives what this one would."""
        if self.gain is not None:
            weight, bias = FusedFold.apply(weight, bias, self.gain, self.shift)
        return self.values, weight, bias


def plain_fold(weight: Tensor, bias: Tensor | None, gain: Tensor, shift: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if shift is not None:
        with without_autocast(weight):
            bias = weight @ shift if bias is None else torch.addmv(bias, weight, shift)
    return weight * gain, bias


class FusedFold(torch.autograd.Function):
    """The backward pass is one pass over the matrix."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor | None, gain: Tensor, shift: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        ctx.save_for_backward(weight, gain, shift)
        return plain_fold(weight, bias, gain, shift)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dfolded: Tensor, dbias: Tensor | None) -> tuple[Tensor | None, ...]:
        from flashgpt.kernels.fused.fold_kernel import unfold

        dweight, dgain, dshift = unfold(dfolded, dbias, *ctx.saved_tensors)
        return dweight, dbias if ctx.needs_input_grad[1] else None, dgain, dshift
