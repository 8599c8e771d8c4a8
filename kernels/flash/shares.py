"""Few key heads make too few tiles to fill the GPU. Each one's query heads are then shared out among several tiles.

Those write their shares of `dk` and `dv` as if they were heads of their own, and one more pass adds them up.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.blocks import load_rows, store_rows
from flashgpt.kernels.flash.launch import View, cdiv, view
from flashgpt.kernels.flash.platform import Platform
from flashgpt.kernels.flash.recording import scratch
from flashgpt.kernels.flash.rowwise import clear, find_rows, over_rows
from flashgpt.kernels.problem import Problem


def splits_of_key_heads(problem: Problem, platform: Platform) -> int:
    batch, key_heads, keys, _ = problem.k.shape
    group = problem.q.shape[1] // key_heads
    if group == 1 or group * problem.max_queries <= 4096:  # too little work to repay adding up the shares
        return 1
    wanted = 2 * platform.processors / (batch * key_heads * cdiv(keys, 128))
    return next((splits for splits in range(1, group) if splits >= wanted and group % splits == 0), group)


@contextmanager
def key_targets(
    problem: Problem, platform: Platform, dk: Tensor, dv: Tensor, idle: Tensor | None = None
) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Where the tiles of keys are to write, and the number of splits. `idle` is as for `scratch`."""
    totals = dk, dv
    if (splits := splits_of_key_heads(problem, platform)) > 1:
        dk, dv = (scratch(x.new_empty(x.shape[0], x.shape[1] * splits, *x.shape[2:]), idle) for x in totals)
    if problem.bounds_keys:  # no tile covers the keys that do not exist
        clear(dk)
        clear(dv)
    yield dk, dv, splits
    if splits > 1:
        for total, shares in zip(totals, (dk, dv), strict=True):
            over_rows(add_shares_kernel, total, view(shares), splits)


@triton.jit(do_not_specialize=["splits", "heads", "length"])
def add_shares_kernel(
    total: View,
    shares: View,
    splits: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    batch, head, rows = find_rows(heads, length, ROWS)
    block = tl.zeros([ROWS, WIDTH], tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        block += load_rows(shares, batch, head * splits + split, 0, length, rows, WIDTH).to(tl.float32)
    store_rows(total, batch, head, 0, length, rows, block)
