"""The Hopper family, in Gluon: one persistent program on each processor, its warps split into roles.

One warp feeds shared memory by TMA (`loader`); the warpgroups multiply asynchronously and do the softmax.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashgpt.kernels.flash import portable
from flashgpt.kernels.flash.delta import compute_delta
from flashgpt.kernels.flash.gradients import Statistics
from flashgpt.kernels.flash.hopper.bias_gradient import bias_gradient_kernel
from flashgpt.kernels.flash.hopper.forward import forward_kernel
from flashgpt.kernels.flash.hopper.key_gradient import key_gradient_kernel
from flashgpt.kernels.flash.hopper.parts import in_parts
from flashgpt.kernels.flash.hopper.query_gradient import query_gradient_kernel
from flashgpt.kernels.flash.hopper.tensor_maps import is_addressable, tensor_map
from flashgpt.kernels.flash.hopper.tiles import (
    HopperTiles,
    backward_tiles,
    bias_tiles,
    forward_tiles,
    full_matrix,
    workload_of,
)
from flashgpt.kernels.flash.launch import cdiv, view
from flashgpt.kernels.flash.platform import Platform
from flashgpt.kernels.flash.recording import launch, scratch
from flashgpt.kernels.flash.rowwise import scale_into
from flashgpt.kernels.flash.schedule import schedule_tiles
from flashgpt.kernels.flash.scores import Rules, rules_of
from flashgpt.kernels.flash.shares import key_targets
from flashgpt.kernels.problem import Problem
from flashgpt.kernels.runtime import dot_precision


def can_run(problem: Problem, *results: Tensor) -> bool:
    q, k, v = problem[:3]
    if q.dtype == torch.float32:  # it is split into new tensors, which pays only if the keys serve many queries
        is_exact = dot_precision(q.dtype, on_nvidia=True) != "tf32"
        return is_exact and max(q.shape[3], v.shape[3]) <= 128 and problem.max_queries >= 256
    return all(map(is_addressable, (q, k, v, *results)))


def attend(problem: Problem, platform: Platform, out: Tensor, lse: Tensor, fill_tail: bool) -> None:
    work = workload_of(problem)
    tiles, inputs = forward_tiles(work), [in_parts(x, work.dim) for x in problem[:3]]
    maps = [*input_maps(problem, inputs, work.dim, tiles), result_map(out, work.dim)]
    run(forward_kernel, problem, platform, rules_of(problem), tiles, Statistics(lse), maps, fill_tail=fill_tail)


def differentiate(
    problem: Problem,
    platform: Platform,
    out: Tensor,
    dout: Tensor,
    statistics: Statistics,
    gradients: tuple[Tensor, Tensor, Tensor],
) -> None:
    """Fill in delta and the gradients of `q`, `k` and `v`."""
    dq, dk, dv = gradients
    work, rules = workload_of(problem), rules_of(problem)
    passes = backward_tiles(work)
    dq_sum = scratch(torch.empty_like(dq, dtype=torch.float32)) if passes[0].adds_dq else None
    # With a sum in fp32, nothing reads or writes dq itself until the end. Like strides mean that it has no gaps.
    idle = dq if dq_sum is not None and dq.stride() == dq_sum.stride() else None

    with key_targets(problem, platform, dk, dv, idle) as (dk, dv, splits):
        if passes[-1].folds:
            folded = scratch(dq.new_empty((*dq.shape[:3], 8), dtype=torch.bfloat16), idle)
            statistics = Statistics(*statistics[:3], folded, problem.scale)
        if not passes[0].finds_delta:
            compute_delta(out, dout, statistics, zeroed=dq_sum)
        *inputs, dout = (in_parts(x, work.dim) for x in (*problem[:3], addressable(dout)))
        for tiles in passes:
            maps = input_maps(problem, inputs, work.dim, tiles)
            maps.append(tensor_map(dout, tiles.step if tiles.by_keys else 64, work.dim))
            if tiles.by_keys:
                maps.append(tensor_map(statistics.folded, tiles.step, 16) if tiles.folds else None)
                maps += result_map(dk, work.dim), result_map(dv, work.dim)
                maps.append(None if dq_sum is None else tensor_map(dq_sum, 64, 64))
                run(key_gradient_kernel, problem, platform, rules, tiles, statistics, maps, splits=splits)
            else:
                maps += tensor_map(out, 64, work.dim) if tiles.finds_delta else None, result_map(dq, work.dim)
                run(query_gradient_kernel, problem, platform, rules, tiles, statistics, maps)
    if dq_sum is not None:
        scale_into(dq, dq_sum, problem.scale)


def bias_gradient(problem: Problem, platform: Platform, dout: Tensor, statistics: Statistics, dbias: Tensor) -> None:
    work, bias = workload_of(problem), problem.bias
    assert bias is not None
    tiles = bias_tiles(work)
    blocks = math.prod(map(cdiv, dbias.shape, (1, 1, tiles.rows, tiles.columns)))
    fills_gpu = 1 not in dbias.shape[2:] and blocks >= platform.processors
    has_one_band = not problem.is_ragged and problem.mask is None
    can_copy = work.dim <= 128 and all(map(is_addressable, (dout, bias, dbias)))
    if not (fills_gpu and has_one_band and can_copy):
        portable.bias_gradient(problem, platform, dout, statistics, dbias)
        return
    maps = [tensor_map(x, tiles.rows, work.dim) for x in (problem.q, dout)]
    maps += [tensor_map(x, tiles.columns, work.dim) for x in (problem.k, problem.v)]
    maps += [tensor_map(x, 64, tiles.columns) for x in (bias, dbias)]
    schedule, _ = schedule_tiles(problem, tiles.rows)
    arguments = schedule, rules_of(problem), statistics, *maps, *dbias.shape[:2], tiles
    launch(bias_gradient_kernel, platform.processors, *arguments, maxnreg=tiles.launch_registers)


def addressable(x: Tensor) -> Tensor:
    """A copy of a 16-bit tensor that TMA cannot read, as from `out.sum()`, costs far less than the portable kernels."""
    if x.dtype == torch.float32 or is_addressable(x):
        return x
    scale_into(copy := scratch(x.new_empty(x.shape)), x, 1.0)
    return copy


def input_maps(problem: Problem, inputs: Sequence[Tensor], dim: int, tiles: HopperTiles) -> list[Any]:
    """Of `q`, `k`, `v` and the bias or the mask."""
    queries, keys = (tiles.step, 64) if tiles.by_keys else (64, tiles.step)
    block = (tiles.step, tiles.rows) if tiles.by_keys else (tiles.rows, tiles.step)
    maps = [tensor_map(x, rows, dim) for x, rows in zip(inputs, (queries, keys, keys), strict=True)]
    return [*maps, tensor_map(full_matrix(problem), *block) if tiles.streams_matrix else None]


def result_map(x: Tensor, dim: int) -> Any:
    return view(x) if x.dtype == torch.float32 else tensor_map(x, 64, dim)


def run(
    kernel: Any,
    problem: Problem,
    platform: Platform,
    rules: Rules,
    tiles: HopperTiles,
    statistics: Statistics,
    maps: Sequence[Any],
    **scheduling: Any,
) -> None:
    programs = platform.processors * tiles.programs
    schedule, count = schedule_tiles(problem, tiles.rows, by_keys=tiles.by_keys, programs=programs, **scheduling)
    launch(kernel, min(count, programs), schedule, rules, statistics, *maps, tiles, maxnreg=tiles.launch_registers)
