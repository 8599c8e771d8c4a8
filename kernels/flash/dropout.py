"""The dropout mask, which is never stored: the product of a row's hash and a column's decides what is dropped."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.backends.dropout import threshold_of


class Dropout(NamedTuple):
    seed: Any
    threshold: Any
    gain: Any  # makes up for what is dropped


def dropout_of(rate: float, seed: Tensor | None) -> Dropout | None:
    return Dropout(seed, threshold_of(rate), 1 / (1 - rate)) if rate else None


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    x *= 0x2C1B3C6D
    x ^= (x >> 15) & 0x1FFFF
    x *= 0x297A2D39
    return x ^ ((x >> 15) & 0x1FFFF)


@triton.jit
def hash_of(line: tl.tensor) -> tl.tensor:
    """Odd, so that a product of two loses no bits."""
    return scramble(line) | 1


@triton.jit
def zero_dropped(dropout: Dropout, row_hashes: tl.tensor, column_hashes: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(row_hashes * column_hashes >= dropout.threshold, x, 0.0)
