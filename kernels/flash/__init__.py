"""The `triton` backend: Gluon kernels on Hopper where they apply, portable Triton everywhere else."""

from types import ModuleType

import torch
from torch import Tensor

from flashgpt.kernels.flash import portable
from flashgpt.kernels.flash.gradients import Statistics
from flashgpt.kernels.flash.launch import cdiv
from flashgpt.kernels.flash.platform import INTERPRETED, Platform, platform_of
from flashgpt.kernels.flash.recording import replay
from flashgpt.kernels.problem import TENSOR_FIELDS, Gradients, Problem
from flashgpt.kernels.runtime import dot_precision


def kernel_name(problem: Problem) -> str:
    """The family that runs the forward pass."""
    if INTERPRETED:
        return "triton-interpreter"
    return "triton-portable" if family_of(problem, platform_of(problem.q.device)) is portable else "triton-hopper"


def forward(problem: Problem, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. Of an `out` that is given, only rows that belong to a sequence are written."""
    fill_tail = out is None
    out, lse = problem.empty_output() if out is None else out, problem.empty_lse()

    def run_pass() -> None:
        platform = platform_of(problem.q.device)
        family_of(problem, platform, out).attend(problem, platform, out, lse, fill_tail)

    fills = () if problem.packed else (out, lse)  # a shortcut would skip the reading of the offsets
    replay(run_pass, (*problem[:TENSOR_FIELDS], out, lse), (forward, fill_tail, settings_of(problem)), fills)
    return out, lse


def backward(
    problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, gradients: Gradients
) -> None:
    dq, dk, dv, dbias, delta = gradients
    platform = platform_of(problem.q.device)
    if (splits := splits_of_key_heads(problem, platform)) > 1:
        dk, dv = (x.new_empty(x.shape[0], x.shape[1] * splits, *x.shape[2:]) for x in (dk, dv))
    if dbias is not None and 1 in dbias.shape[2:]:  # too few blocks to fill a GPU, so each head gets a line of its own
        dbias = lse.new_empty(*problem.q.shape[:2], *dbias.shape[2:])
    if problem.kv_starts is not None or problem.kv_lengths is not None:  # no tile covers the keys that do not exist
        dk.zero_()
        dv.zero_()
    dlse = None if dlse is None else dlse.contiguous()

    def run_pass() -> None:
        statistics = Statistics(lse, dlse, delta)
        family = family_of(problem, platform, out, dq, dk, dv)
        family.differentiate(problem, platform, out, dout, statistics, (dq, dk, dv))
        if dbias is not None:
            portable.bias_gradient(problem, platform, dout, statistics, dbias)

    tensors = (*problem[:TENSOR_FIELDS], out, lse, dout, dlse, dq, dk, dv, dbias, delta)
    replay(run_pass, tensors, (backward, settings_of(problem)))
    if splits > 1:
        for total, shares in ((gradients.dk, dk), (gradients.dv, dv)):
            torch.sum(shares.unflatten(1, (-1, splits)), dim=2, out=total)
    if dbias is not None and gradients.dbias is not None and dbias is not gradients.dbias:
        gradients.dbias.copy_(dbias.sum_to_size(gradients.dbias.shape))


def settings_of(problem: Problem) -> tuple[object, ...]:
    """All that a pass depends on beside its tensors."""
    return problem[TENSOR_FIELDS:], dot_precision(problem.q.dtype, on_nvidia=True)


def splits_of_key_heads(problem: Problem, platform: Platform) -> int:
    """Few key heads make too few tiles to fill the GPU. Each one's query heads are then shared out among several."""
    batch, key_heads, keys, _ = problem.k.shape
    group = problem.q.shape[1] // key_heads
    if group == 1 or group * problem.max_queries < 4096:  # too little work to repay adding up the shares
        return 1
    wanted = 1.5 * platform.processors / (batch * key_heads * cdiv(keys, 128))
    return next((splits for splits in range(1, group) if splits >= wanted and group % splits == 0), group)


def family_of(problem: Problem, platform: Platform, *results: Tensor) -> ModuleType:
    if platform.is_hopper and not portable.is_decoding(problem):
        from flashgpt.kernels.flash import hopper  # Gluon cannot be used beside the interpreter

        if hopper.can_run(problem, *results):
            return hopper
    return portable
