"""How the Hopper kernels are laid out, as pure functions of the kind of work. Nothing is tuned at run time."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch

from flashgpt.kernels.flash.launch import padded
from flashgpt.kernels.flash.scores import Rules
from flashgpt.kernels.problem import Problem

# From this many keys a query, five products a step and a sum in fp32 beat the seven products of two kernels.
LONG_WALK = 2048


class Workload(NamedTuple):
    """All that the choice of tiles depends on."""

    dim: int  # padded
    long: bool
    deterministic: bool
    reads_matrix: bool  # a bias or a mask
    only_scales: bool  # a logit is a product times a positive number
    drops: bool
    keeps_max: bool  # the largest score at the band's edges is likely to serve for the whole row


@dataclass(frozen=True)
class HopperTiles:
    step: int  # indices along the walked axis
    stages: int  # steps that shared memory holds
    groups: int = 2  # warpgroups
    own_slots: int = 1  # tiles whose own rows it holds
    in_registers: bool = False  # the own rows are kept there, which frees their slot at once
    staged: bool = True  # results have shared memory of their own to leave through
    turns: bool = True
    pin: bool = True
    loader_registers: int = 24
    # The forward pass
    keeps_max: bool = False  # inner steps keep the maximum that the edges found
    checked: bool = False  # inner steps cut corners, so a tile may have to be done again
    # The gradient of the queries
    finds_delta: bool = False
    # The gradients of keys and values
    by_keys: bool = False
    gives_dk: bool = True
    gives_dv: bool = True
    adds_dq: bool = False
    folds_offset: bool = False  # K Q^T starts from the log-sum-exp
    folds_delta: bool = False  # V dO^T starts from delta

    rough_tanh: ClassVar[bool] = True

    @property
    def rows(self) -> int:
        return 64 * self.groups

    @property
    def registers(self) -> int:
        """For each thread of a warpgroup. A processor has 512 for every 128 threads."""
        return (512 - self.loader_registers) // self.groups // 8 * 8

    @property
    def launch_registers(self) -> int:
        return 512 // (self.groups + 1) // 8 * 8


def workload_of(problem: Problem, rules: Rules) -> Workload:
    left, right = problem.left, problem.right
    reach = min(problem.max_queries, problem.max_keys)
    if left is not None and right is not None:
        reach = min(reach, left + right)
    elif left is not None or right is not None:
        reach //= 2
    reads_matrix = rules.bias is not None or rules.mask is not None
    return Workload(
        padded(max(problem.q.shape[3], problem.v.shape[3]), 32),
        reach >= LONG_WALK,
        problem.deterministic,
        reads_matrix,
        rules.inside_tanh is rules.before_bias is None,
        rules.dropout is not None,
        problem.q.dtype == torch.bfloat16 and not reads_matrix and (rules.slopes is None or right == 0),
    )


@functools.cache
def forward_tiles(work: Workload) -> HopperTiles:
    if work.dim == 256:
        tiles = HopperTiles(step=64, stages=2, staged=False)
    elif work.dim == 128:
        tiles = HopperTiles(step=128, stages=2, in_registers=True)
    else:
        tiles = HopperTiles(step=128, stages=4, own_slots=2)
    if work.reads_matrix:  # its block needs registers too
        tiles = replace(tiles, step=64)
    return replace(tiles, keeps_max=work.keeps_max, checked=not work.reads_matrix)


@functools.cache
def backward_tiles(work: Workload) -> tuple[HopperTiles, ...]:
    """One entry for each kernel that is to run."""
    step = 32 if work.dim == 256 else 64 if work.dim == 128 or work.reads_matrix else 128
    keys = HopperTiles(step, stages=3, by_keys=True, folds_offset=work.only_scales, folds_delta=not work.drops)
    if work.dim == 256:  # dk and dv do not fit the registers together
        keys = replace(keys, staged=False)
        return HopperTiles(step, stages=3, staged=False), replace(keys, gives_dk=False), replace(keys, gives_dv=False)
    if work.long and not work.deterministic and work.dim * step == 2 * 64 * 64:  # 64 x 64 of dq for each warpgroup
        return (replace(keys, stages=3 if step == 64 else 2, adds_dq=True),)
    if work.dim == 128:
        return HopperTiles(step, stages=3, in_registers=True, finds_delta=True), keys
    return HopperTiles(step, stages=3, own_slots=2, finds_delta=True), replace(keys, own_slots=2)
