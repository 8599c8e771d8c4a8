"""The Hopper family, in Gluon: one persistent program on each processor, its warps split into roles.

One warp feeds shared memory by TMA (`loader`); the warpgroups multiply asynchronously and do the softmax.
"""

from typing import Any

import torch
from torch import Tensor

from flashgpt.kernels.flash.hopper.forward import forward_kernel
from flashgpt.kernels.flash.hopper.key_gradient import key_gradient_kernel
from flashgpt.kernels.flash.hopper.query_gradient import query_gradient_kernel
from flashgpt.kernels.flash.hopper.tensor_maps import is_addressable, tensor_map
from flashgpt.kernels.flash.hopper.tiles import HopperTiles, Workload, backward_tiles, forward_tiles, workload_of
from flashgpt.kernels.flash.launch import launch
from flashgpt.kernels.flash.platform import Platform
from flashgpt.kernels.flash.portable.rowwise import compute_delta, scale_into
from flashgpt.kernels.flash.schedule import schedule_tiles
from flashgpt.kernels.flash.scores import Rules, rules_of
from flashgpt.kernels.problem import Problem


def can_address(*tensors: Tensor) -> bool:
    return all(map(is_addressable, tensors))


def attend(problem: Problem, platform: Platform, out: Tensor, lse: Tensor, fill_tail: bool) -> None:
    rules = rules_of(problem)
    work = workload_of(problem, rules)
    tiles = forward_tiles(work)
    maps = (
        tensor_map(problem.q, 64, work.dim),
        tensor_map(problem.k, tiles.step, work.dim),
        tensor_map(problem.v, tiles.step, work.dim),
        tensor_map(out, 64, work.dim),
    )
    run(forward_kernel, problem, platform, rules, work, tiles, *maps, lse, fill_tail=fill_tail)


def differentiate(
    problem: Problem,
    platform: Platform,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    gradients: tuple[Tensor, Tensor, Tensor],
) -> Tensor:
    """Fill in the gradients of `q`, `k` and `v`, and return delta."""
    dq, dk, dv = gradients
    if not is_addressable(dout):  # as from `out.sum()`; a copy costs far less than the portable kernels would
        dout = dout.clone(memory_format=torch.contiguous_format)
    rules = rules_of(problem)
    work = workload_of(problem, rules)
    passes = backward_tiles(work)
    dq_sum = torch.empty_like(dq, dtype=torch.float32) if passes[0].adds_dq else None
    delta = torch.empty_like(lse) if passes[0].finds_delta else compute_delta(out, dout, lse, dlse, zeroed=dq_sum)
    for tiles in passes:
        queries, keys = (tiles.step, 64) if tiles.by_keys else (64, tiles.step)
        inputs = (
            tensor_map(problem.q, queries, work.dim),
            tensor_map(problem.k, keys, work.dim),
            tensor_map(problem.v, keys, work.dim),
            tensor_map(dout, queries, work.dim),
            lse,
            delta,
        )
        if tiles.by_keys:
            outputs = (tensor_map(dk, 64, work.dim), tensor_map(dv, 64, work.dim))
            shared = None if dq_sum is None else tensor_map(dq_sum, 64, 64)
            run(key_gradient_kernel, problem, platform, rules, work, tiles, *inputs, *outputs, shared)
        else:
            for_delta = (tensor_map(out, 64, work.dim), dlse) if tiles.finds_delta else (None, None)
            others = (*for_delta, tensor_map(dq, 64, work.dim))
            run(query_gradient_kernel, problem, platform, rules, work, tiles, *inputs, *others, reusable=dlse is None)
    if dq_sum is not None:
        scale_into(dq, dq_sum, problem.scale)
    return delta


def run(
    kernel: Any,
    problem: Problem,
    platform: Platform,
    rules: Rules,
    work: Workload,
    tiles: HopperTiles,
    *arguments: object,
    fill_tail: bool = True,
    reusable: bool = True,
) -> None:
    schedule, count = schedule_tiles(problem, tiles.rows, by_keys=tiles.by_keys, fill_tail=fill_tail, queued=True)
    q = problem.q
    variant = None
    if reusable and rules.is_plain:
        variant = (kernel.fn, tiles, work, q.dtype, q.device, schedule.spans is None, problem.packed, rules.has_left)
    programs = min(count, platform.processors)
    launch(kernel, programs, schedule, rules, *arguments, tiles, variant=variant, maxnreg=tiles.launch_registers)
