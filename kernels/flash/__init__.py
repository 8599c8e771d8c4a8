"""The `triton` backend: Gluon kernels on Hopper where they apply, portable Triton everywhere else."""

import contextlib
from types import ModuleType

import torch
from torch import Tensor

from flashgpt.kernels.flash import portable
from flashgpt.kernels.flash.gradients import Statistics
from flashgpt.kernels.flash.launch import cdiv
from flashgpt.kernels.flash.platform import INTERPRETED, Platform, platform_of
from flashgpt.kernels.problem import Gradients, Problem


def kernel_name(problem: Problem) -> str:
    """The family that runs the forward pass."""
    if INTERPRETED:
        return "triton-interpreter"
    return "triton-portable" if family_of(problem, platform_of(problem.q.device)) is portable else "triton-hopper"


def forward(problem: Problem, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. Of an `out` that is given, only rows that belong to a sequence are written."""
    device = problem.q.device
    platform = platform_of(device)
    family = family_of(problem, platform) if out is None else family_of(problem, platform, out)
    fill_tail = out is None
    out, lse = problem.empty_output() if out is None else out, problem.empty_lse()
    with current(device):
        family.attend(problem, platform, out, lse, fill_tail)
    return out, lse


def backward(
    problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, gradients: Gradients
) -> None:
    device = problem.q.device
    platform = platform_of(device)
    dq, dk, dv, dbias, delta = gradients
    totals, splits = (dk, dv), splits_of_key_heads(problem, platform)
    if splits > 1:
        dk, dv = (x.new_empty(x.shape[0], x.shape[1] * splits, *x.shape[2:]) for x in totals)
    if problem.kv_starts is not None or problem.kv_lengths is not None:  # no tile covers the keys that do not exist
        dk.zero_()
        dv.zero_()
    statistics = Statistics(lse, None if dlse is None else dlse.contiguous(), delta)
    with current(device):
        family = family_of(problem, platform, dq, dk, dv)
        family.differentiate(problem, platform, out, dout, statistics, (dq, dk, dv))
        if dbias is not None:
            portable.bias_gradient(problem, platform, dout, statistics, dbias)
    if splits > 1:
        for total, shares in zip(totals, (dk, dv), strict=True):
            torch.sum(shares.unflatten(1, (-1, splits)), dim=2, out=total)


def splits_of_key_heads(problem: Problem, platform: Platform) -> int:
    """Few key heads make too few tiles to fill the GPU. Each one's query heads are then shared out among several."""
    batch, key_heads, keys, _ = problem.k.shape
    group = problem.q.shape[1] // key_heads
    if group == 1 or group * problem.max_queries < 4096:  # too little work to repay adding up the shares
        return 1
    wanted = 1.5 * platform.processors / (batch * key_heads * cdiv(keys, 128))
    return next((splits for splits in range(1, group) if splits >= wanted and group % splits == 0), group)


def family_of(problem: Problem, platform: Platform, *outputs: Tensor) -> ModuleType:
    if platform.is_hopper and not portable.is_decoding(problem):
        from flashgpt.kernels.flash import hopper  # Gluon cannot be used beside the interpreter

        if hopper.can_address(problem.q, problem.k, problem.v, *outputs):
            return hopper
    return portable


def current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device."""
    if INTERPRETED or device.index == torch.cuda.current_device():
        return contextlib.nullcontext()
    return torch.cuda.device(device)
