"""Kernels that go over the rows of a tensor once."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.blocks import load_rows, store_rows
from flashgpt.kernels.flash.launch import View, await_earlier_kernels, cdiv, padded, program_from_end, view
from flashgpt.kernels.flash.platform import INTERPRETED
from flashgpt.kernels.flash.recording import launch

BLOCK_ELEMENTS = 1 << 15 if INTERPRETED else 1 << 12


def scale_into(target: Tensor, source: Tensor, scale: float) -> None:
    over_rows(scale_kernel, target, view(source), scale)


def clear(target: Tensor) -> None:
    over_rows(clear_rows_kernel, target)


def over_rows(kernel: Any, x: Tensor, *arguments: Any, width: int | None = None) -> None:
    """Give each program of `kernel` a block of the rows of `x`, which it finds with `find_rows`."""
    batch, heads, length, dim = x.shape
    width = width or padded(dim)
    rows = BLOCK_ELEMENTS // width
    launch(kernel, batch * heads * cdiv(length, rows), view(x), *arguments, heads, length, rows, width)


@triton.jit
def find_rows(heads: tl.tensor, length: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Neighbouring programs take neighbouring heads, whose rows are often neighbours in memory too."""
    await_earlier_kernels()
    index, blocks = program_from_end(), (length + (ROWS - 1)) // ROWS
    head, rest = index % heads, index // heads
    return rest // blocks, head, rest % blocks * ROWS + tl.arange(0, ROWS)


@triton.jit(do_not_specialize=["heads", "length"])
def scale_kernel(
    target: View,
    source: View,
    scale: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    batch, head, rows = find_rows(heads, length, ROWS)
    store_rows(target, batch, head, 0, length, rows, load_rows(source, batch, head, 0, length, rows, WIDTH) * scale)


@triton.jit(do_not_specialize=["heads", "length"])
def clear_rows_kernel(
    target: View, heads: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    batch, head, rows = find_rows(heads, length, ROWS)
    store_rows(target, batch, head, 0, length, rows, tl.zeros([ROWS, WIDTH], tl.float32))
