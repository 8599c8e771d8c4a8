"""How the Hopper kernels are laid out, as pure functions of the kind of work. Nothing is tuned at run time."""

import functools
import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from flashgpt.kernels.flash.hopper.tensor_maps import is_addressable
from flashgpt.kernels.flash.launch import padded
from flashgpt.kernels.problem import Problem


class Workload(NamedTuple):
    """All that the choice of tiles depends on."""

    dim: int  # padded
    reach: int  # the keys that an average query sees, rounded down to a power of two
    deterministic: bool
    streams_bias: bool  # TMA can fetch it
    reads_matrix: bool  # each thread has to fetch its part of a bias or a mask
    drops: bool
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
    programs: int = 1  # on each processor
    streams_bias: bool = False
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
        return 32 if self.groups == 3 else 24

    @property
    def registers(self) -> int:
        """For each thread of a warpgroup. A processor has 512 for every 128 threads."""
        return (self.launch_registers * (self.groups + 1) - self.loader_registers) // self.groups // 8 * 8

    @property
    def launch_registers(self) -> int:
        return 512 // self.programs // (self.groups + 1) // 8 * 8


def full_bias(problem: Problem) -> Tensor:
    assert problem.bias is not None
    return problem.bias.expand(*problem.q.shape[:3], problem.k.shape[2])


def workload_of(problem: Problem) -> Workload:
    left, right, bias = problem.left, problem.right, problem.bias
    reach = min(problem.max_queries, problem.max_keys)
    if problem.packed:  # between the longest sequence and the average one
        reach = math.isqrt(reach * problem.k.shape[2] // problem.sequences)
    if left is not None and right is not None:
        reach = min(reach, left + right)
    elif left is not None or right is not None:
        reach //= 2
    # TMA wants every block to start on a 16-byte boundary, which a window's or a sequence's own start would upset.
    from_zero = left is None and not problem.packed and problem.kv_starts is None
    dim = padded(max(problem.q.shape[3], problem.v.shape[3]), 32)
    streams_bias = bias is not None and dim < 256 and from_zero and is_addressable(full_bias(problem))
    reads_matrix = (bias is not None and not streams_bias) or problem.mask is not None
    folds = bias is problem.softcap is None and not problem.dropout and 1e-30 < abs(problem.scale) < 1e30
    peaks_at_edge = bias is problem.mask is None and (problem.alibi_slopes is None or right == 0)
    return Workload(
        dim,
        padded(reach + 1, 2) // 2,
        problem.deterministic,
        streams_bias,
        reads_matrix,
        problem.dropout > 0,
        folds and not reads_matrix and problem.alibi_slopes is None,
        folds,
        problem.q.dtype == torch.bfloat16 and peaks_at_edge,
    )


@functools.cache
def forward_tiles(work: Workload) -> HopperTiles:
    if work.dim == 256:
        tiles = HopperTiles(step=64, stages=2, staged=False)
    elif work.dim == 128 and work.reach <= (1024 if work.is_lean and work.keeps_max else 64):  # narrower edges
        tiles = HopperTiles(step=64, stages=2 if work.streams_bias else 4, in_registers=work.is_lean)
    elif work.dim == 128:
        tiles = HopperTiles(step=128, stages=2, in_registers=work.is_lean and work.keeps_max)
    # At smaller dims the softmax takes longer than the products, and a third warpgroup hides more of it. Where the
    # band's edges are much of the work, each warpgroup is a program of its own, which keeps the edges narrow.
    elif (work.reach <= 512 or work.drops) and not (work.reads_matrix or work.streams_bias):
        tiles = HopperTiles(step=64, stages=3, groups=1, programs=3, own_slots=2)
    elif work.reach >= 4096 and work.is_lean:
        tiles = HopperTiles(step=128, stages=4, groups=3, own_slots=2)
    else:
        tiles = HopperTiles(step=128, stages=3 if work.streams_bias else 4, own_slots=2, in_registers=work.is_lean)
    if work.reads_matrix or (work.streams_bias and work.dim == 128):  # to leave it registers, or shared memory
        tiles = replace(tiles, step=64)
    checked = not (work.reads_matrix or work.streams_bias)
    return replace(tiles, streams_bias=work.streams_bias, keeps_max=work.keeps_max, checked=checked)


@functools.cache
def backward_tiles(work: Workload) -> tuple[HopperTiles, ...]:
    """One entry for each kernel that is to run."""
    if work.dim == 256:  # dk and dv do not fit the registers together
        queries = HopperTiles(step=32, stages=3, staged=False)
        values = HopperTiles(step=64, stages=2, staged=False, by_keys=True, gives_dk=False)
        return queries, values, replace(queries, by_keys=True, gives_dv=False)
    step = 128 if work.dim < 128 and work.is_lean else 64
    tiles = HopperTiles(step, stages=2 if work.streams_bias and work.dim == 128 else 3, streams_bias=work.streams_bias)
    keys, queries = replace(tiles, by_keys=True, folds=work.folds), replace(tiles, finds_delta=True)
    # Over a long walk, five products a step and a sum in fp32 beat the seven products of two kernels.
    if work.reach >= 2048 and work.dim >= 64 and work.is_lean and not work.deterministic:
        return (replace(keys, stages=2, adds_dq=True),)
    if work.dim == 128:
        return replace(queries, in_registers=work.is_lean), keys
    return replace(queries, own_slots=2), replace(keys, own_slots=2)
