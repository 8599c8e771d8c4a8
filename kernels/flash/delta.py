"""The pass before the backward kernels, unless the first of them finds delta itself."""

import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.blocks import load_rows, store_rows
from flashgpt.kernels.flash.gradients import Statistics, delta_of, load_lse, store_delta
from flashgpt.kernels.flash.launch import View, view
from flashgpt.kernels.flash.rowwise import find_rows, over_rows


def compute_delta(out: Tensor, dout: Tensor, statistics: Statistics, zeroed: Tensor | None = None) -> None:
    """Fill in the rest of `statistics`. The same pass clears `zeroed`, which is shaped like `out`."""
    over_rows(delta_kernel, out, view(dout), statistics, None if zeroed is None else view(zeroed))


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
