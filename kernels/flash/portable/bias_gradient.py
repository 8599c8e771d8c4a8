"""The gradient of the bias. Each program owns one block of it and sums over whatever that block was broadcast to."""

import triton
import triton.language as tl

from flashgpt.kernels.flash.band import band_of, reach_of
from flashgpt.kernels.flash.launch import View
from flashgpt.kernels.flash.portable.backward import Saved, load_queries, query_step
from flashgpt.kernels.flash.portable.blocks import narrow
from flashgpt.kernels.flash.schedule import Schedule, sizes_of, tile_at
from flashgpt.kernels.flash.scores import Rows, Rules


@triton.jit
def take_axis(
    index: tl.tensor, size: tl.tensor, STEP: tl.constexpr, SUMMED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Peel one axis off a program's index: the range that it covers there, and the rest of the index."""
    if SUMMED:
        return 0 * index, size, index
    else:
        blocks = (size + (STEP - 1)) // STEP
        first = index % blocks * STEP
        return first, first + STEP, index // blocks


@triton.jit
def overlap(
    first: tl.tensor, stop: tl.tensor, start: tl.tensor, end: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The part of range(first, stop, STEP) whose steps touch [start, end)."""
    return first + tl.maximum(start - first, 0) // STEP * STEP, tl.minimum(stop, end)


@triton.jit
def bias_gradient_kernel(
    schedule: Schedule, rules: Rules, saved: Saved, dbias: View, SUMMED: tl.constexpr, TILES: tl.constexpr
) -> None:
    """SUMMED says, for each of the four axes, whether `dbias` has size 1 there."""
    rules, saved = rules, saved  # see `View`
    sizes = sizes_of(schedule)
    first_key, stop_key, index = take_axis(tl.program_id(0), sizes.keys, TILES.step, SUMMED[3])
    first_query, stop_query, index = take_axis(index, sizes.queries, TILES.rows, SUMMED[2])
    first_head, stop_head, index = take_axis(index, sizes.heads, 1, SUMMED[1])
    first_sequence, stop_sequence, index = take_axis(index, sizes.sequences, 1, SUMMED[0])
    row_offsets, key_offsets = tl.arange(0, TILES.rows), tl.arange(0, TILES.step)

    total = tl.full([TILES.rows, TILES.step], 0.0, tl.float32)
    for sequence in range(first_sequence, stop_sequence):
        for head in range(first_head, stop_head):
            tile = tile_at(schedule, sizes, sequence + 0 * index, head + 0 * index, 0 * index)
            band = band_of(sizes, tile, False)
            # The blocks are the tensor's, so here they may begin before the sequence does.
            low, high = overlap(first_query - tile.q_start, stop_query - tile.q_start, 0, tile.q_length, TILES.rows)
            for first in range(low, high, TILES.rows):
                rows = Rows(sizes, tile, band, first + row_offsets)
                queries = load_queries(rules, saved, sizes, tile, tile.head, rows.index, TILES)
                start, end = reach_of(band, first + 0 * index, first + (TILES.rows - 1))
                near, far = overlap(first_key - tile.k_start, stop_key - tile.k_start, start, end, TILES.step)
                for position in range(near, far, TILES.step):
                    ds, _damping, _k = query_step(rules, saved, rows, queries, position, TILES, True)
                    total += tl.where((rows.index >= 0)[:, None] & (position + key_offsets >= 0)[None, :], ds, 0.0)

    lines, keys = first_query + row_offsets[:, None], first_key + key_offsets[None, :]
    if SUMMED[2]:
        total, lines = tl.sum(total, 0, keep_dims=True), tl.full([1, 1], 0, tl.int32)
    if SUMMED[3]:
        total, keys = tl.sum(total, 1, keep_dims=True), tl.full([1, 1], 0, tl.int32)
    corner = first_sequence.to(tl.int64) * dbias.batch_stride + first_head.to(tl.int64) * dbias.head_stride
    pointers = dbias.pointer + corner + lines.to(tl.int64) * dbias.row_stride + keys
    tl.store(pointers, narrow(total, dbias.pointer.dtype.element_ty), (lines < sizes.queries) & (keys < dbias.columns))
