"""Tile sizes, as pure functions of the platform, the type and the dims. Nothing is tuned at run time."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from flashgpt.kernels.flash.platform import INTERPRETER, Platform


def padded(dim: int, least: int = 16) -> int:
    """Blocks are powers of two."""
    return max(least, 1 << (dim - 1).bit_length())


@dataclass(frozen=True)
class PortableTiles:
    rows: int  # that a program owns
    step: int  # along the other axis
    warps: int
    stages: int  # steps whose loads are in flight
    dim: int
    value_dim: int
    precision: str  # of fp32 products


class PortableChoice(NamedTuple):
    forward: PortableTiles
    decode: PortableTiles
    queries: PortableTiles
    keys: PortableTiles
    bias: PortableTiles


@functools.cache
def portable_tiles(
    platform: Platform,
    dtype: torch.dtype,
    dim: int,
    value_dim: int,
    reads_matrix: bool = False,
    allow_tf32: bool = False,
) -> PortableChoice:
    """`reads_matrix` says that a bias or a mask is loaded with each step."""
    dim, value_dim = padded(dim), padded(value_dim)
    precision = "ieee"
    if dtype == torch.float32 and platform.is_nvidia:
        precision = "tf32" if allow_tf32 else "tf32x3"  # three TF32 products are as accurate as one in fp32

    def tiles(rows: int, step: int, warps: int, stages: int) -> PortableTiles:
        return PortableTiles(rows, step, warps, stages, dim, value_dim, precision)

    if platform == INTERPRETER:  # it pays for each operation, hardly for its size
        return PortableChoice(tiles(128, 128, 1, 1), tiles(16, 64, 1, 1), *[tiles(128, 128, 1, 1)] * 3)

    width = max(dim, value_dim)
    if dtype == torch.float32:
        forward = tiles(128, 32, 8, 2) if width <= 128 else tiles(32, 16, 4, 1)
        queries = keys = (
            tiles(64, 32, 4, 1) if width <= 64 else tiles(32, 32, 4, 1) if width <= 128 else tiles(16, 16, 4, 1)
        )
        return PortableChoice(forward, tiles(16, 32, 4, 2), queries, keys, queries)
    forward = tiles(128, 64, 8, 3) if width <= 64 else tiles(128, 128, 8, 2) if width <= 128 else tiles(64, 32, 4, 2)
    queries = tiles(128, 64, 8, 2) if width <= 128 else tiles(64, 32, 4, 1)
    keys = tiles(128, 32, 8, 2) if width <= 128 else tiles(32, 32, 8, 1)
    if reads_matrix:
        forward = replace(forward, step=32)
    return PortableChoice(forward, tiles(16, 64, 4, 3), queries, keys, tiles(64, 64, 4, 1))
