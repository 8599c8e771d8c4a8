"""Attention as `torch.autograd.Function`s, in the form that the tests of Stanford's CS336 expect."""

from typing import Any

import torch
from torch import Tensor

from flashgpt.kernels import autograd
from flashgpt.kernels.arguments import build_problem, with_axes, with_four_axes
from flashgpt.kernels.problem import Problem


class FlashAttentionTiled(torch.autograd.Function):
    """`apply(q, k, v, is_causal)` by `tiled`. The one saved (batch, queries) tensor is the log-sum-exp."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
        return _forward(ctx, "tiled", q, k, v, is_causal)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, "tiled", dout)


class FlashAttentionTriton(torch.autograd.Function):
    """`apply(q, k, v, is_causal)` by `triton`. The one saved (batch, queries) tensor is the log-sum-exp."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
        return _forward(ctx, "triton", q, k, v, is_causal)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, "triton", dout)


def _forward(ctx: Any, backend: str, q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    problem = build_problem(q, k, v, causal=is_causal)
    out, lse = (with_axes(q.ndim, x) for x in autograd.attend(backend, problem))
    q, k, v, *ctx.settings = problem
    ctx.save_for_backward(q, k, v, out, lse)
    return out


def _backward(ctx: Any, backend: str, dout: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse = ctx.saved_tensors
    problem = Problem(q, k, v, *ctx.settings)
    dq, dk, dv, _, _ = autograd.differentiate(
        backend, problem, with_four_axes(out), lse.view(q.shape[:3]), with_four_axes(dout), None, bias_grad=False
    )
    return *(with_axes(out.ndim, x) for x in (dq, dk, dv)), None
