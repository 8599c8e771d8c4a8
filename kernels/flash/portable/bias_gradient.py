"""The gradient of the bias. Each program owns one block of it and sums over whatever that block was broadcast to."""

import triton
import triton.language as tl

from flashgpt.kernels.flash.band import band_of, reach_of
from flashgpt.kernels.flash.blocks import address_in, narrow
from flashgpt.kernels.flash.launch import View
from flashgpt.kernels.flash.portable.backward import Saved, load_queries, query_step
from flashgpt.kernels.flash.schedule import Schedule, Sizes, sizes_of, tile_at
from flashgpt.kernels.flash.scores import Rows, Rules


@triton.jit
def take_axis(index: tl.tensor, size: tl.tensor, STEP: tl.constexpr, SUMMED: tl.constexpr) -> tl.tuple:
    """Peel one axis off a program's index: the range that it covers there, and the rest of the index."""
    if SUMMED:
        return (0 * index, size), index
    else:
        blocks = (size + (STEP - 1)) // STEP
        first = index % blocks * STEP
        return (first, first + STEP), index // blocks


@triton.jit
def narrow_down(schedule: Schedule, sizes: Sizes, sequences: tl.tuple, queries: tl.tuple, keys: tl.tuple) -> tl.tuple:
    """Shrink these ranges to the box around all the pairs in them that are visible. Indices are the tensors'."""
    low, high = (sequences[1], queries[1], keys[1]), (sequences[0], queries[0], keys[0])
    for sequence in range(sequences[0], sequences[1]):
        tile = tile_at(schedule, sizes, sequence + 0 * sizes.heads, 0, 0)
        first, stop = tl.maximum(queries[0] - tile.q_start, 0), tl.minimum(queries[1] - tile.q_start, tile.q_length)
        near, far = reach_of(band_of(sizes, tile, None, False), first, stop - 1)
        near, far = tl.maximum(near + tile.k_start, keys[0]), tl.minimum(far + tile.k_start, keys[1])
        if (first < stop) & (near < far):
            low = (tl.minimum(low[0], sequence), tl.minimum(low[1], tile.q_start + first), tl.minimum(low[2], near))
            high = (tile.sequence + 1, tl.maximum(high[1], tile.q_start + stop), tl.maximum(high[2], far))
    return (low[0], high[0]), (low[1], high[1]), (low[2], high[2])


@triton.jit
def steps_over(span: tl.tuple, STEP: tl.constexpr) -> tl.tuple:
    """The first and the number of the blocks that touch a range."""
    first = span[0] // STEP
    return first, tl.maximum((span[1] + (STEP - 1)) // STEP - first, 0)


@triton.jit
def bias_gradient_kernel(
    schedule: Schedule, rules: Rules, saved: Saved, dbias: View, SUMMED: tl.constexpr, TILES: tl.constexpr
) -> None:
    """SUMMED says, for each of the four axes, whether `dbias` has size 1 there."""
    rules, saved = rules, saved  # see `View`
    sizes = sizes_of(schedule)
    keys, index = take_axis(tl.program_id(0), sizes.keys, TILES.step, SUMMED[3])
    queries, index = take_axis(index, sizes.queries, TILES.rows, SUMMED[2])
    heads, index = take_axis(index, sizes.heads, 1, SUMMED[1])
    sequences, index = take_axis(index, sizes.sequences, 1, SUMMED[0])
    row_offsets, key_offsets = tl.arange(0, TILES.rows), tl.arange(0, TILES.step)
    lines, columns = queries[0] + row_offsets[:, None], keys[0] + key_offsets[None, :]
    exists = (lines < sizes.queries) & ((columns < dbias.columns) | SUMMED[3])
    bias = tl.load(address_in(rules.bias, sequences[0], heads[0], lines, columns), exists, 0.0)

    # One flat loop, so that its loads are pipelined.
    box = narrow_down(schedule, sizes, sequences, queries, keys)
    first_sequence, sequence_steps = steps_over(box[0], 1)
    first_query, query_steps = steps_over(box[1], TILES.rows) if SUMMED[2] else (queries[0] // TILES.rows, 1)
    first_key, key_steps = steps_over(box[2], TILES.step) if SUMMED[3] else (keys[0] // TILES.step, 1)
    head_steps = sizes.heads if SUMMED[1] else 1
    total = tl.full([TILES.rows, TILES.step], 0.0, tl.float32)
    for step in range(sequence_steps * head_steps * query_steps * key_steps):
        key_block, rest = first_key + step % key_steps, step // key_steps
        query_block, rest = first_query + rest % query_steps, rest // query_steps
        tile = tile_at(schedule, sizes, first_sequence + rest // head_steps, heads[0] + rest % head_steps, 0)
        # The blocks are the tensor's, so they may begin before the sequence does.
        first, position = query_block * TILES.rows - tile.q_start, key_block * TILES.step - tile.k_start
        rows = Rows(sizes, tile, band_of(sizes, tile, None, False), first + row_offsets)
        own = load_queries(rules, saved, sizes, tile, tile.head, rows.index, TILES)
        ds, _damping, _k = query_step(rules, saved, rows, own, position, bias, TILES, True)
        if schedule.spans is not None:
            ds = tl.where((rows.index >= 0)[:, None] & (position + key_offsets >= 0)[None, :], ds, 0.0)
        total += ds

    if SUMMED[2]:
        total, lines = tl.sum(total, 0, keep_dims=True), tl.full([1, 1], 0, tl.int32)
    if SUMMED[3]:
        total, columns = tl.sum(total, 1, keep_dims=True), tl.full([1, 1], 0, tl.int32)
    exists = (lines < sizes.queries) & (columns < dbias.columns)
    tl.store(
        address_in(dbias, sequences[0], heads[0], lines, columns), narrow(total, dbias.pointer.dtype.element_ty), exists
    )
