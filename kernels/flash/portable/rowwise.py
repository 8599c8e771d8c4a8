"""The passes over memory before and after the backward kernels."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.gradients import Statistics, delta_of, load_lse, store_delta
from flashgpt.kernels.flash.launch import View, cdiv, launch, padded, view
from flashgpt.kernels.flash.platform import INTERPRETED
from flashgpt.kernels.flash.portable.blocks import load_rows, store_rows

BLOCK_ELEMENTS = 1 << 15 if INTERPRETED else 1 << 12


def compute_delta(out: Tensor, dout: Tensor, statistics: Statistics, zeroed: Tensor | None = None) -> None:
    """Fill in the rest of `statistics`. The same pass clears `zeroed`, which is shaped like `out`."""
    run(delta_kernel, out, view(dout), statistics, None if zeroed is None else view(zeroed))


def scale_into(target: Tensor, source: Tensor, scale: float) -> None:
    run(scale_kernel, target, view(source), scale)


def run(kernel: Any, x: Tensor, *arguments: Any) -> None:
    batch, heads, length, dim = x.shape
    width = padded(dim)
    rows = BLOCK_ELEMENTS // width
    launch(kernel, batch * heads * cdiv(length, rows), view(x), *arguments, heads, length, rows, width)


@triton.jit
def find_rows(heads: tl.tensor, length: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    index, blocks = tl.program_id(0), (length + (ROWS - 1)) // ROWS
    return index // blocks // heads, index // blocks % heads, index % blocks * ROWS + tl.arange(0, ROWS)


@triton.jit(do_not_specialize=["heads", "length"])
def delta_kernel(
    out: View,
    dout: View,
    statistics: Statistics,
    zeroed: View,
    heads: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    batch, head, rows = find_rows(heads, length, ROWS)
    index = (batch * heads + head).to(tl.int64) * length + rows
    out_block = load_rows(out, batch, head, 0, length, rows, WIDTH)
    total = delta_of(out_block, load_rows(dout, batch, head, 0, length, rows, WIDTH))
    store_delta(statistics, total, load_lse(statistics, index, rows < length), index, rows < length)
    if zeroed is not None:
        store_rows(zeroed, batch, head, 0, length, rows, tl.full([ROWS, WIDTH], 0.0, tl.float32))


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
