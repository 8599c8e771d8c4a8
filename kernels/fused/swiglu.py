"""The gate of a SwiGLU MLP: one pass over memory in each direction."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from flashgpt.kernels import fused


def swiglu(x: Tensor) -> Tensor:
    """The SiLU of the first half of each row, times its second half."""
    return (FusedSwiGLU.apply if fused.can_fuse(x) else plain_swiglu)(x)


def plain_swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


class FusedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        from flashgpt.kernels.fused.swiglu_kernel import apply_gate

        ctx.save_for_backward(x)
        return apply_gate(x, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        from flashgpt.kernels.fused.swiglu_kernel import apply_gate

        (x,) = ctx.saved_tensors
        return apply_gate(x, dy.contiguous())
