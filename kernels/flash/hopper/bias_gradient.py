"""The gradient of a bias that has an entry for every query and key.

A program keeps one block of the bias in its registers, and walks over the batch rows and heads that share that block.
Each step brings new queries and new keys, so the block is as large as shared memory allows.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from flashgpt.kernels.flash.band import band_of, hide_outside, reach_of
from flashgpt.kernels.flash.gradients import Statistics, load_statistics, logit_gradients, probabilities
from flashgpt.kernels.flash.hopper.channel import (
    Channel,
    fill,
    make_channel,
    make_stream,
    operands_in,
    receive,
    release,
    reserve,
)
from flashgpt.kernels.flash.hopper.intrinsics import (
    SPARE_BARRIERS,
    STREAM_BARRIERS,
    compute_now,
    count_to,
    round_pairs,
    sync_warps,
    tma_store,
    unpack_pairs,
)
from flashgpt.kernels.flash.hopper.products import product_layout, start_product, zeros
from flashgpt.kernels.flash.hopper.tensor_maps import Place, TensorMap, coordinates, place_of
from flashgpt.kernels.flash.hopper.warpgroup import await_stores, split_roles
from flashgpt.kernels.flash.launch import await_earlier_kernels
from flashgpt.kernels.flash.schedule import Schedule, Sizes, Tile, row_index, sizes_of, tile_at
from flashgpt.kernels.flash.scores import Rows, Rules, score


class Job(NamedTuple):
    """What every warp of a program is given."""

    schedule: Schedule
    rules: Rules
    statistics: Statistics
    queries: Channel  # with the output's gradient
    keys: Channel  # with the values
    biases: Channel  # a message for each warpgroup; the gradient leaves through the same slot
    batch: Any  # the sizes of the bias: 1, or those of the queries
    heads: Any


class Block(NamedTuple):
    tile: Tile  # of the first step
    key: Any  # its first
    steps: Any  # none, if all of it is hidden


@gluon.jit(do_not_specialize=["batch", "heads"])
def bias_gradient_kernel(
    schedule: Schedule,
    rules: Rules,
    statistics: Statistics,
    q: TensorMap,
    dout: TensorMap,
    k: TensorMap,
    v: TensorMap,
    bias: TensorMap,
    dbias: TensorMap,
    batch: gl.tensor,
    heads: gl.tensor,
    TILES: gl.constexpr,
) -> None:
    queries, keys = make_stream((q, dout), STREAM_BARRIERS, TILES), make_stream((k, v), SPARE_BARRIERS, TILES)
    job = Job(schedule, rules, statistics, queries, keys, make_channel((bias,), 2 * TILES.groups, 1, 1), batch, heads)
    await_earlier_kernels()
    split_roles(sum_blocks, load_blocks, job, dbias, TILES)


@gluon.jit
def count_blocks(job: Job, sizes: Sizes, TILES: gl.constexpr) -> gl.tuple:
    """Along the queries, along the keys, and in all."""
    down, across = gl.cdiv(sizes.queries, TILES.rows), gl.cdiv(sizes.keys, TILES.columns)
    return down, across, job.batch * job.heads * down * across


@gluon.jit
def find_block(job: Job, sizes: Sizes, index: gl.tensor, TILES: gl.constexpr) -> Block:
    down, across, _ = count_blocks(job, sizes, TILES)
    key, first, plane = index % across * TILES.columns, index // across % down * TILES.rows, index // across // down
    tile = tile_at(job.schedule, sizes, plane // job.heads, plane % job.heads, first)
    start, stop = reach_of(band_of(sizes, tile, None, False), first, first + TILES.rows - 1)
    steps = (sizes.sequences // job.batch) * (sizes.heads // job.heads)
    return Block(tile, key, gl.where((start < key + TILES.columns) & (key < stop), steps, 0))


@gluon.jit
def tile_of_step(job: Job, sizes: Sizes, block: Block, step: gl.tensor) -> Tile:
    heads, tile = sizes.heads // job.heads, block.tile
    return tile_at(job.schedule, sizes, tile.sequence + step // heads, tile.head + step % heads, tile.first)


@gluon.jit
def own_place(block: Block, GROUP: gl.constexpr) -> Place:
    """Of a warpgroup's rows, in the bias or its gradient."""
    return place_of(block.tile, block.tile.head, block.tile.first + 64 * GROUP, block.key, False)


@gluon.jit
def load_blocks(job: Job, TILES: gl.constexpr) -> None:
    GROUPS: gl.constexpr = TILES.groups
    sizes, count, streamed = sizes_of(job.schedule), 0, 0
    for index in range(gl.program_id(0), count_blocks(job, sizes, TILES)[2], gl.num_programs(0)):
        block = find_block(job, sizes, index, TILES)
        for group in gl.static_range(GROUPS):
            fill(job.biases, reserve(job.biases, count + group), own_place(block, group))
        count += GROUPS
        for step in range(block.steps):
            tile = tile_of_step(job, sizes, block, step)
            fill(job.queries, reserve(job.queries, streamed), place_of(tile, tile.head, tile.first, 0, False))
            fill(job.keys, reserve(job.keys, streamed), place_of(tile, tile.head // sizes.group, block.key, 0, True))
            streamed += 1


@gluon.jit
def sum_blocks(job: Job, dbias: TensorMap, GROUP: gl.constexpr, TILES: gl.constexpr) -> None:
    """A warpgroup takes its rows of a block in pieces of `step` keys."""
    PIECES: gl.constexpr = TILES.columns // TILES.step
    sizes, count, streamed = sizes_of(job.schedule), 0, 0
    offsets = gl.arange(0, TILES.step, gl.SliceLayout(0, product_layout(TILES.step)))
    for index in range(gl.program_id(0), count_blocks(job, sizes, TILES)[2], gl.num_programs(0)):
        block = find_block(job, sizes, index, TILES)
        queries = block.tile.first + 64 * GROUP + gl.arange(0, 64, gl.SliceLayout(1, product_layout(TILES.step)))
        rows = Rows(sizes, block.tile, band_of(sizes, block.tile, None, False), queries)
        statistics = read_statistics(job, block, rows, 0)
        slot = job.biases.buffers[0].index(receive(job.biases, count + GROUP))
        pieces = [slot.slice(piece * TILES.step, TILES.step, dim=1) for piece in count_to(PIECES)]
        positions = [block.key + piece * TILES.step for piece in count_to(PIECES)]
        biases = [read_bias(pieces[piece], rows, positions[piece], offsets) for piece in count_to(PIECES)]

        totals = [zeros(TILES.step) for _ in count_to(PIECES)]
        for step in range(block.steps):
            following = read_statistics(job, block, rows, step + 1)  # a step early, which hides their latency
            here = Rows(sizes, tile_of_step(job, sizes, block, step), rows.band, queries)
            unpacked = [unpack_pairs(pairs, dbias.dtype) for pairs in biases]
            totals = take_step(job, here, positions, offsets, unpacked, totals, statistics, streamed, GROUP, TILES)
            statistics, streamed = following, streamed + 1

        for piece in gl.static_range(PIECES):
            pieces[piece].store(totals[piece].to(dbias.dtype))
        fence_async_shared()
        sync_warps()
        tma_store(dbias, coordinates(dbias, own_place(block, GROUP)), slot)
        await_stores()
        release(job.biases, count + GROUP)
        count += TILES.groups


@gluon.jit
def read_bias(piece: gl.shared_memory_descriptor, rows: Rows, position: gl.tensor, offsets: gl.tensor) -> gl.tensor:
    """In pairs, which take half the registers, and with -inf outside the band, which is the same for all steps."""
    bias = piece.load(product_layout(piece.shape[1])).to(gl.float32)
    return round_pairs(hide_outside(rows.band, bias, rows.index, position, offsets, True), piece.dtype)


@gluon.jit
def read_statistics(job: Job, block: Block, rows: Rows, step: gl.tensor) -> gl.tuple:
    tile = tile_of_step(job, rows.sizes, block, step)
    inside = (rows.index < tile.q_length) & (step < block.steps)
    return load_statistics(job.rules, job.statistics, row_index(rows.sizes, tile, tile.head, rows.index), inside)


@gluon.jit
def take_step(
    job: Job,
    rows: Rows,
    positions: gl.tuple,
    offsets: gl.tensor,
    biases: gl.tuple,
    totals: gl.tuple,
    statistics: gl.tuple,
    streamed: gl.tensor,
    GROUP: gl.constexpr,
    TILES: gl.constexpr,
) -> gl.tuple:
    """Adds the gradient of the logits to `totals`, piece by piece."""
    offset, delta = statistics
    q, dout = [x[0].slice(64 * GROUP, 64) for x in operands_in(job.queries, receive(job.queries, streamed))]
    keys = operands_in(job.keys, receive(job.keys, streamed))
    sums: gl.tuple = ()
    for piece in gl.static_range(len(positions)):
        k, v = [x[0].slice(piece * TILES.step, TILES.step) for x in keys]
        products, dp = start_product((q,), (k,), TILES), start_product((dout,), (v,), TILES)
        products = warpgroup_mma_wait(1, deps=[products])
        head, position, bias = rows.tile.head, positions[piece], biases[piece]
        scores, _damping, site = score(job.rules, rows, head, position, offsets, products, bias, TILES, False)
        p = probabilities(job.rules, scores, offset[:, None])
        dp = warpgroup_mma_wait(0, deps=[dp])
        sums += (totals[piece] + logit_gradients(job.rules, site, p, dp, delta[:, None]),)
        if piece + 1 < len(positions):  # two pieces under way at once would spill registers
            compute_now(sums[piece], streamed)
    release(job.queries, streamed)
    release(job.keys, streamed)
    return sums
