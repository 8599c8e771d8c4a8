"""The kernel of `FusedRotation`. Its rows are the heads of all tokens, one after another."""

import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.launch import cdiv, launch_now, padded, program_from_end

BLOCK_PAIRS = 2048


def turn(x: Tensor, cos: Tensor, sin: Tensor, turned_heads: int, direction: float) -> Tensor:
    batch, length, heads, dim = x.shape
    out, half = x.new_empty(x.shape), dim // 2
    rows, block_rows = batch * length * heads, BLOCK_PAIRS // padded(half)
    tensors = x.contiguous(), cos.contiguous(), sin.contiguous(), out
    sizes = rows, cos.numel() // half, heads, turned_heads, half, block_rows, padded(half)
    launch_now(turn_kernel, x.device, cdiv(rows, block_rows), *tensors, direction, *sizes)
    return out


@triton.jit(do_not_specialize=["rows", "positions"])
def turn_kernel(
    x: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    out: tl.tensor,
    direction: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    TURNED_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = program_from_end() * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    index, inside = row.to(tl.int64) * (2 * HALF) + column, (row < rows) & (column < HALF)
    angle, turns = row // HEADS % positions * HALF + column, inside & (row % HEADS < TURNED_HEADS)
    cos, sin = tl.load(cosines + angle, turns, 1.0), tl.load(sines + angle, turns, 0.0) * direction
    first, second = turn_pairs(tl.load(x + index, inside), tl.load(x + index + HALF, inside), cos, sin)
    tl.store(out + index, first, inside)
    tl.store(out + index + HALF, second, inside)


@triton.jit
def turn_pairs(first: tl.tensor, second: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first, second, cos, sin = [x.to(tl.float32) for x in (first, second, cos, sin)]
    return first * cos - second * sin, second * cos + first * sin
