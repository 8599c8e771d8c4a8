"""The forward pass for a few queries and many keys, where reading the cache is all the work.

Query heads that share a key head share a tile, so the cache is read once. The keys are split among programs, so that
one sequence fills the GPU; a second kernel joins the parts.
"""

import triton
import triton.language as tl

from flashgpt.kernels.flash.band import band_of, walk_of
from flashgpt.kernels.flash.blocks import load_rows
from flashgpt.kernels.flash.launch import View, await_earlier_kernels
from flashgpt.kernels.flash.portable.forward import Queries, attend, empty_state, write_rows
from flashgpt.kernels.flash.schedule import Schedule, row_index, sizes_of, tile_at
from flashgpt.kernels.flash.scores import Rows, Rules
from flashgpt.kernels.flash.softmax import softmax_step

MAX_QUERIES = tl.constexpr(16)
JOIN_STEP = tl.constexpr(64)


@triton.jit(do_not_specialize=["splits"])
def decode_kernel(
    schedule: Schedule,
    rules: Rules,
    q: View,
    k: View,
    v: View,
    out: View,
    lse: tl.tensor,
    parts: tl.tuple,
    splits: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    """Writes `out` and `lse` or, if there are `parts`, each split's state to those."""
    rules = rules  # see `View`
    await_earlier_kernels()
    sizes = sizes_of(schedule)
    key_heads = sizes.heads // sizes.group
    blocks = (sizes.queries * sizes.group + (TILES.rows - 1)) // TILES.rows
    index = tl.program_id(0)
    block, index = index % blocks, index // blocks
    key_head, index = index % key_heads, index // key_heads
    split, sequence = index % splits, index // splits

    tile = tile_at(schedule, sizes, sequence, key_head, 0 * block)
    band = band_of(sizes, tile, None, False)
    walk = walk_of(band, tile.first, MAX_QUERIES, TILES.step)
    slots = block * TILES.rows + tl.arange(0, TILES.rows)
    rows, heads = slots // sizes.group, key_head * sizes.group + slots % sizes.group
    q_block = load_rows(q, tile.batch, heads, tile.q_start, tile.q_length, rows, TILES.dim)
    queries = Queries(Rows(sizes, tile, band, rows), walk, heads[:, None], key_head, q_block)

    first_step, stop_step = walk.steps * split // splits, walk.steps * (split + 1) // splits
    state = empty_state(TILES.rows, TILES.value_dim)
    state = attend(rules, queries, k, v, state, first_step, stop_step, TILES, True)
    if parts is None:
        write_rows(rules, sizes, tile, heads, rows, state, out, lse)
    else:
        part, inside = row_index(sizes, tile, heads, rows) * splits + split, rows < tile.q_length
        columns = tl.arange(0, TILES.value_dim)[None, :]
        tl.store(parts[0] + part, state[0], inside)
        tl.store(parts[1] + part, state[1], inside)
        tl.store(parts[2] + part[:, None] * TILES.value_dim + columns, state[2], inside[:, None])


@triton.jit(do_not_specialize=["splits"])
def join_kernel(
    schedule: Schedule, rules: Rules, parts: tl.tuple, splits: tl.tensor, out: View, lse: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """One more softmax for each query, in which the splits' maxima are the scores."""
    rules = rules  # see `View`
    await_earlier_kernels()
    sizes = sizes_of(schedule)
    index = tl.program_id(0)
    rows, head = index % sizes.queries + tl.arange(0, 1), index // sizes.queries
    tile = tile_at(schedule, sizes, head // sizes.heads, head % sizes.heads, 0 * index)
    row_max, row_sum, accumulator = empty_state(1, WIDTH)
    for first in range(0, splits, JOIN_STEP):
        split = first + tl.arange(0, JOIN_STEP)[None, :]
        part, exists = index.to(tl.int64) * splits + split, split < splits
        maxima = tl.load(parts[0] + part, exists, -float("inf"))
        sums = tl.load(parts[1] + part, exists, 0.0)
        values = tl.load(parts[2] + part.T * WIDTH + tl.arange(0, WIDTH)[None, :], exists.T, 0.0)
        weights, row_max, rescale = softmax_step(rules, maxima, row_max, False)
        row_sum = row_sum * rescale + tl.sum(weights * sums, 1)
        accumulator = accumulator * rescale[:, None] + tl.sum(weights.T * values, 0)[None, :]
    write_rows(rules, sizes, tile, tile.head, rows, (row_max, row_sum, accumulator), out, lse)
