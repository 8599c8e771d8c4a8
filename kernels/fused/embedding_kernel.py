"""The kernel of `FusedEmbedding`. A program takes one token."""

import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.launch import WITH_ASSERTIONS, launch_now, padded


def move_rows(
    x: Tensor, tokens: Tensor, table: Tensor, positions: Tensor, position_table: Tensor | None, *, backward: bool
) -> None:
    """Fills `x` from the tables or, `backward`, adds it to them."""
    vocab, width = table.shape
    places = 0 if position_table is None else len(position_table)
    tensors = x, tokens.contiguous(), table, positions.contiguous(), position_table
    sizes = positions.numel(), vocab, places, width, padded(width)
    launch_now(move_rows_kernel, x.device, tokens.numel(), *tensors, *sizes, backward, num_warps=2, **WITH_ASSERTIONS)


@triton.jit(do_not_specialize=["period", "vocab", "places"])
def move_rows_kernel(
    x: tl.tensor,
    tokens: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    position_table: tl.tensor,
    period: tl.tensor,
    vocab: tl.tensor,
    places: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    row, feature = tl.program_id(0), tl.arange(0, BLOCK)
    x, inside = x + row.to(tl.int64) * WIDTH + feature, feature < WIDTH
    table += read_index(tokens + row, vocab) * WIDTH + feature
    if position_table is not None:
        position_table += read_index(positions + row % period, places) * WIDTH + feature

    if BACKWARD:
        dx = tl.load(x, inside).to(tl.float32)
        tl.atomic_add(table, dx, inside, sem="relaxed")
        if position_table is not None:
            tl.atomic_add(position_table, dx, inside, sem="relaxed")
    else:
        total = tl.load(table, inside)
        if position_table is not None:
            total += tl.load(position_table, inside)
        tl.store(x, total, inside)


@triton.jit
def read_index(pointer: tl.tensor, limit: tl.tensor) -> tl.tensor:
    index = tl.load(pointer).to(tl.int64)
    tl.device_assert((index >= 0) & (index < limit), "a token or a position has no embedding")
    return index
