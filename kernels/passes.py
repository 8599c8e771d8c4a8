"""The forward and backward pass of the backends that recompute, `tiled` and `triton`, behind one pair of functions."""

import functools
import importlib
import math
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from flashgpt.kernels.backends import tiled
from flashgpt.kernels.problem import Gradients, Problem, empty_in_order_of
from flashgpt.kernels.runtime import require_triton


def forward(backend: str, problem: Problem, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    module = implementation(backend, problem)
    if not _has_no_pairs(problem):
        return module.forward(problem, out)
    if problem.q.numel() == 0:
        return problem.empty_output() if out is None else out, problem.empty_lse()
    return tiled.forward(problem, out)  # there is no tile to compute: this fills in what a query without keys gets


def backward(
    backend: str,
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    bias_grad: bool,
    into: Sequence[Tensor] | None = None,
) -> Gradients:
    """`into` is where `dq`, `dk` and `dv` are to go, such as three views of one buffer."""
    gradients = empty_gradients(problem, bias_grad, into)
    if _has_no_pairs(problem):
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
        if dlse is not None:
            gradients.delta.sub_(dlse)
    else:
        implementation(backend, problem).backward(problem, out, lse, dout, dlse, gradients)
    return gradients


def sinks_gradient(problem: Problem, lse: Tensor, delta: Tensor) -> Tensor | None:
    """A sink is a score like any other, with a value of zero."""
    if problem.sinks is None:
        return None
    terms = -torch.exp(problem.sinks[:, None] - lse) * delta
    return terms.masked_fill(lse == -math.inf, 0).sum(dim=(0, 2))


def empty_gradients(problem: Problem, bias_grad: bool, into: Sequence[Tensor] | None = None) -> Gradients:
    dq, dk, dv = into or [empty_in_order_of(x, x.shape[3]) for x in (problem.q, problem.k, problem.v)]
    dbias = problem.bias.new_empty(problem.bias.shape) if bias_grad and problem.bias is not None else None
    return Gradients(dq, dk, dv, dbias, problem.empty_lse())


def implementation(backend: str, problem: Problem) -> ModuleType:
    if backend == "tiled":
        return tiled
    require_triton(problem.q)
    return _flash()


@functools.cache
def _flash() -> ModuleType:
    return importlib.import_module("flashgpt.kernels.flash")


def _has_no_pairs(problem: Problem) -> bool:
    return problem.q.numel() == 0 or problem.k.numel() == 0 or problem.sequences == 0
