"""The Hopper family, in Gluon: one persistent program on each processor, its warps split into roles.

One warp feeds shared memory by TMA (`loader`); the warpgroups multiply asynchronously and do the softmax.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashgpt.kernels.flash.gradients import Statistics
from flashgpt.kernels.flash.hopper.forward import forward_kernel
from flashgpt.kernels.flash.hopper.key_gradient import key_gradient_kernel
from flashgpt.kernels.flash.hopper.query_gradient import query_gradient_kernel
from flashgpt.kernels.flash.hopper.tensor_maps import is_addressable, tensor_map
from flashgpt.kernels.flash.hopper.tiles import HopperTiles, backward_tiles, forward_tiles, full_bias, workload_of
from flashgpt.kernels.flash.launch import launch
from flashgpt.kernels.flash.platform import Platform
from flashgpt.kernels.flash.portable.rowwise import compute_delta, scale_into
from flashgpt.kernels.flash.schedule import schedule_tiles
from flashgpt.kernels.flash.scores import rules_of
from flashgpt.kernels.problem import Problem


def can_address(*tensors: Tensor) -> bool:
    return all(map(is_addressable, tensors))


def attend(problem: Problem, platform: Platform, out: Tensor, lse: Tensor, fill_tail: bool) -> None:
    work = workload_of(problem)
    tiles = forward_tiles(work)
    maps = [*input_maps(problem, work.dim, tiles), tensor_map(out, 64, work.dim)]
    run(forward_kernel, problem, platform, work.dim, tiles, Statistics(lse), maps, fill_tail=fill_tail)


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
    if not is_addressable(dout):  # as from `out.sum()`; a copy costs far less than the portable kernels would
        dout = dout.clone(memory_format=torch.contiguous_format)
    work = workload_of(problem)
    passes = backward_tiles(work)
    dq_sum = torch.empty_like(dq, dtype=torch.float32) if passes[0].adds_dq else None
    if passes[-1].folds:
        shape = (*dq.shape[:3], 8)
        # With a sum in fp32, nothing reads or writes dq itself until the end.
        is_free = dq_sum is not None and dq.untyped_storage().nbytes() == dq.nbytes
        room = dq.as_strided((math.prod(shape),), (1,)).view(shape) if is_free else dq.new_empty(shape)
        parts = room.view(torch.bfloat16)
        statistics = Statistics(*statistics[:3], parts, problem.scale)
    if not passes[0].finds_delta:
        compute_delta(out, dout, statistics, zeroed=dq_sum)
    for tiles in passes:
        maps = [*input_maps(problem, work.dim, tiles), tensor_map(dout, tiles.step if tiles.by_keys else 64, work.dim)]
        if tiles.by_keys:
            kernel, splits = key_gradient_kernel, dk.shape[1] // problem.k.shape[1]
            maps.append(tensor_map(parts, tiles.step, 16) if tiles.folds else None)
            maps += tensor_map(dk, 64, work.dim), tensor_map(dv, 64, work.dim)
            maps.append(None if dq_sum is None else tensor_map(dq_sum, 64, 64))
        else:
            kernel, splits = query_gradient_kernel, 1
            maps += tensor_map(out, 64, work.dim) if tiles.finds_delta else None, tensor_map(dq, 64, work.dim)
        run(kernel, problem, platform, work.dim, tiles, statistics, maps, splits=splits)
    if dq_sum is not None:
        scale_into(dq, dq_sum, problem.scale)


def input_maps(problem: Problem, dim: int, tiles: HopperTiles) -> list[Any]:
    """Of `q`, `k`, `v` and the bias."""
    queries, keys = (tiles.step, 64) if tiles.by_keys else (64, tiles.step)
    bias = None
    if tiles.streams_bias:
        block = (tiles.step, tiles.rows) if tiles.by_keys else (tiles.rows, tiles.step)
        bias = tensor_map(full_bias(problem), *block)
    return [
        tensor_map(problem.q, queries, dim),
        tensor_map(problem.k, keys, dim),
        tensor_map(problem.v, keys, dim),
        bias,
    ]


def run(
    kernel: Any,
    problem: Problem,
    platform: Platform,
    dim: int,
    tiles: HopperTiles,
    statistics: Statistics,
    maps: Sequence[Any],
    **scheduling: Any,
) -> None:
    schedule, count = schedule_tiles(problem, tiles.rows, by_keys=tiles.by_keys, queued=True, **scheduling)
    rules, q, variant = rules_of(problem), problem.q, None
    if rules.is_plain and statistics.dlse is None:  # then no tensor of the caller's is read through a pointer
        variant = (kernel.fn, tiles, dim, q.dtype, q.device, schedule.spans is None, problem.packed, rules.has_left)
    arguments = (schedule, rules, statistics, *maps, tiles)
    programs = min(count, platform.processors * tiles.programs)
    launch(kernel, programs, *arguments, variant=variant, maxnreg=tiles.launch_registers)
