"""Tile sizes for Hopper, as pure functions of the kind of work."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from flashgpt.kernels.flash.launch import padded
from flashgpt.kernels.problem import Problem

LONG_WALK = 2048


class Workload(NamedTuple):
    dim: int
    value_dim: int
    wide_range: bool
    reads_matrix: bool
    long: bool
    deterministic: bool


def workload_of(problem: Problem) -> Workload:
    dim, value_dim = padded(problem.q.shape[3], 32), padded(problem.v.shape[3], 32)
    dim = value_dim = max(dim, value_dim)
    left, right = problem.left, problem.right
    reach = min(problem.max_queries, problem.max_keys)
    if left is not None and right is not None:
        reach = min(reach, left + right)
    reads_matrix = problem.bias is not None or problem.mask is not None
    wide_range = problem.q.dtype == torch.bfloat16 and not reads_matrix and (problem.alibi_slopes is None or right == 0)
    return Workload(
        dim,
        value_dim,
        wide_range,
        reads_matrix,
        reach > LONG_WALK,
        problem.deterministic,
    )


@dataclass(frozen=True)
class HopperTiles:
    step: int
    stages: int
    groups: int = 2
    own_slots: int = 1
    staged: bool = True
    in_registers: bool = False
    turns: bool = True
    pin: bool = True
    keeps_max: bool = False
    checked: bool = False
    by_keys: bool = False
    gives_dk: bool = True
    gives_dv: bool = True
    adds_dq: bool = False
    loader_registers: int = 24
    rough_tanh: bool = True

    @property
    def rows(self) -> int:
        return 64 * self.groups

    @property
    def registers(self) -> int:
        return (512 - self.loader_registers) // self.groups // 8 * 8

    @property
    def launch_registers(self) -> int:
        return 512 // (self.groups + 1) // 8 * 8


@functools.cache
def forward_tiles(work: Workload) -> HopperTiles:
    if work.dim == 256:
        tiles = HopperTiles(64, 2, staged=False)
    elif work.dim == 128:
        tiles = HopperTiles(128, 2)
    else:
        tiles = HopperTiles(128, 4, own_slots=2)
    if work.reads_matrix:
        tiles = replace(tiles, step=64)
    return replace(tiles, keeps_max=work.wide_range, checked=not work.reads_matrix)


@functools.cache
def backward_tiles(work: Workload) -> tuple[HopperTiles, ...]:
    if work.dim == 256:
        tiles = HopperTiles(32, 3, staged=False)
        return tiles, replace(tiles, by_keys=True, gives_dk=False), replace(tiles, by_keys=True, gives_dv=False)
    step = 64 if work.dim == 128 or work.reads_matrix else 128
    if work.long and not work.deterministic and work.dim * step == 64 * 128:
        return (HopperTiles(step, 3 if step == 64 else 2, by_keys=True, adds_dq=True, pin=False),)
    if work.dim == 128:
        return HopperTiles(64, 4, in_registers=True), HopperTiles(64, 3, by_keys=True)
    return HopperTiles(step, 4, own_slots=2), HopperTiles(step, 4, own_slots=2, by_keys=True)
