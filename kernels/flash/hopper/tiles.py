"""How the Hopper kernels are laid out, as pure functions of the kind of work. Nothing is tuned at run time."""

import functools
import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch

from flashgpt.kernels.flash.launch import padded
from flashgpt.kernels.problem import Problem


class Workload(NamedTuple):
    """All that the choice of tiles depends on."""

    dim: int  # padded
    reach: int  # the keys that an average query sees, rounded down to a power of two
    deterministic: bool
    reads_matrix: bool  # a bias or a mask
    is_lean: bool  # no option claims registers in the inner loop
    folds: bool  # the backward pass can subtract the log-sum-exp and delta before the scores are formed
    keeps_max: bool  # the largest score at the band's edges is likely to serve for the whole row


@dataclass(frozen=True)
class HopperTiles:
    step: int  # indices along the walked axis
    stages: int  # steps that shared memory holds
    groups: int = 2  # warpgroups
    own_slots: int = 1  # tiles whose own rows it holds
    in_registers: bool = False  # the own rows are kept there, which frees their slot at once
    staged: bool = True  # results have shared memory of their own to leave through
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
    folds: bool = False  # the tensor cores subtract the log-sum-exp and delta

    rough_tanh: ClassVar[bool] = True

    @property
    def rows(self) -> int:
        return 64 * self.groups

    @property
    def loader_registers(self) -> int:
        return 24 if self.groups == 2 else 32

    @property
    def registers(self) -> int:
        """For each thread of a warpgroup. A processor has 512 for every 128 threads."""
        return (512 - self.loader_registers) // self.groups // 8 * 8

    @property
    def launch_registers(self) -> int:
        return 512 // (self.groups + 1) // 8 * 8


def workload_of(problem: Problem) -> Workload:
    left, right, bias = problem.left, problem.right, problem.bias
    reach = min(problem.max_queries, problem.max_keys)
    if problem.packed:  # between the longest sequence and the average one
        reach = math.isqrt(reach * problem.k.shape[2] // problem.sequences)
    if left is not None and right is not None:
        reach = min(reach, left + right)
    elif left is not None or right is not None:
        reach //= 2
    reads_matrix = bias is not None or problem.mask is not None
    folds = bias is problem.softcap is None and not problem.dropout and 1e-30 < abs(problem.scale) < 1e30
    return Workload(
        padded(max(problem.q.shape[3], problem.v.shape[3]), 32),
        padded(reach + 1, 2) // 2,
        problem.deterministic,
        reads_matrix,
        folds and not reads_matrix and problem.alibi_slopes is None,
        folds,
        problem.q.dtype == torch.bfloat16 and not reads_matrix and (problem.alibi_slopes is None or right == 0),
    )


@functools.cache
def forward_tiles(work: Workload) -> HopperTiles:
    if work.dim == 256:
        tiles = HopperTiles(step=64, stages=2, staged=False)
    elif work.dim == 128:
        tiles = HopperTiles(step=128, stages=2, in_registers=work.is_lean)
    else:
        # The softmax takes longer than the products here. A third warpgroup hides more of it, but widens the edges.
        groups = 3 if work.reach >= 4096 and work.is_lean else 2
        tiles = HopperTiles(step=128, stages=4, groups=groups, own_slots=2)
    if work.reads_matrix:  # its block needs registers too
        tiles = replace(tiles, step=64)
    return replace(tiles, keeps_max=work.keeps_max, checked=not work.reads_matrix)


@functools.cache
def backward_tiles(work: Workload) -> tuple[HopperTiles, ...]:
    """One entry for each kernel that is to run."""
    if work.dim == 256:  # dk and dv do not fit the registers together
        queries = HopperTiles(step=32, stages=3, staged=False)
        return queries, replace(queries, by_keys=True, gives_dk=False), replace(queries, by_keys=True, gives_dv=False)
    step = 128 if work.dim < 128 and work.is_lean else 64
    keys = HopperTiles(step, stages=3, by_keys=True, folds=work.folds)
    # Over a long walk, five products a step and a sum in fp32 beat the seven products of two kernels.
    if work.reach >= 2048 and work.dim >= 64 and work.is_lean and not work.deterministic:
        return (replace(keys, stages=2, adds_dq=True),)
    queries = HopperTiles(step, stages=3, finds_delta=True)
    if work.dim == 128:
        return replace(queries, in_registers=work.is_lean), keys
    return replace(queries, own_slots=2), replace(keys, own_slots=2)
