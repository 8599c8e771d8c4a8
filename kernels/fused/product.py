"""A matrix product for Hopper that hands each tile to an epilogue while the tile is still in the registers.

One warp feeds a ring of shared memory. Two warpgroups take alternate tiles, and take turns on the tensor cores: while
one multiplies, the other runs its epilogue.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from flashgpt.kernels.flash.hopper.channel import Channel, make_barriers, receive, release, reserve
from flashgpt.kernels.flash.hopper.intrinsics import (
    STREAM_BARRIERS,
    TURN_BARRIERS,
    barrier_arrive,
    barrier_wait,
    count_to,
    tma_load,
    tma_store,
)
from flashgpt.kernels.flash.hopper.products import product_layout, zeros
from flashgpt.kernels.flash.hopper.tensor_maps import TensorMap, block_layout
from flashgpt.kernels.flash.hopper.warpgroup import stage
from flashgpt.kernels.flash.launch import cdiv, launch_now
from flashgpt.kernels.flash.platform import platform_of

# A tile is two strips, one below the other. A strip is what one product instruction covers.
ROWS, COLUMNS, DEPTH = gl.constexpr(64), gl.constexpr(128), gl.constexpr(64)
STRIPS = gl.constexpr(2)
SLOTS = gl.constexpr(5)  # with the warpgroups' own blocks, all of shared memory
PROLOGUE_STEP = gl.constexpr(3)  # by then the last tile's stores have drained, so waiting for them holds nothing up
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # the warpgroups


class Tile(NamedTuple):
    """What an epilogue works with."""

    row: Any
    column: Any
    matrices: Any  # tensor maps in the product's shape
    blocks: Any  # shared memory for two strips, which belongs to this warpgroup
    barriers: Any  # one for each block
    count: Any  # of this warpgroup's earlier tiles


def multiply(
    x: Tensor,
    weight: Tensor,
    matrices: list[Tensor],
    *extras: Any,
    transposed: bool,
    epilogue: Any,
    prologue: Any = None,
) -> None:
    """For each tile of `x @ weight` or, if `transposed`, of `x @ weight.T`, calls `epilogue(tile, strips, extras)`.

    It can read and write up to three `matrices` of the product's shape.
    `prologue(tile)` runs during the tile's product, and can fetch what the epilogue will need.
    """
    operands = describe(x, ROWS, DEPTH), describe(weight, *((COLUMNS, DEPTH) if transposed else (DEPTH, COLUMNS)))
    maps = [describe(matrix, ROWS, COLUMNS) for matrix in matrices]
    maps += maps[:1] * (3 - len(maps))  # Triton 3.6 takes no tuple of tensor maps
    rows, columns = maps[0].shape
    tiles = cdiv(rows, STRIPS.value * ROWS.value) * cdiv(columns, COLUMNS.value)
    programs = min(tiles, platform_of(x.device).processors)
    launch_now(
        product_kernel, x.device, programs, *operands, *maps, extras, transposed, prologue, epilogue, maxnreg=168
    )


def describe(x: Tensor, rows: gl.constexpr, columns: gl.constexpr) -> TensorDescriptor:
    block = [rows.value, columns.value]
    return TensorDescriptor.from_tensor(x.flatten(0, -2).contiguous(), block, block_layout(columns.value, 16))


@gluon.jit
def product_kernel(
    x: TensorMap,
    weight: TensorMap,
    out: TensorMap,
    second: TensorMap,
    third: TensorMap,
    extras: gl.tuple,
    TRANSPOSED: gl.constexpr,
    PROLOGUE: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    buffers = [allocate(x, SLOTS) for _ in count_to(STRIPS)], allocate(weight, SLOTS)
    operands = Channel((x, weight), buffers, make_barriers(SLOTS, 1), (STREAM_BARRIERS, 128 + 32))
    blocks = [allocate(out, 1).index(0) for _ in count_to(4)]
    barriers = [make_barriers(1, 1).index(0) for _ in count_to(4)]
    matrices = out, second, third
    gl.warp_specialize(
        [
            (compute_tiles, (operands, matrices, blocks, barriers, extras, FIRST, TRANSPOSED, PROLOGUE, EPILOGUE)),
            (compute_tiles, (operands, matrices, blocks, barriers, extras, SECOND, TRANSPOSED, PROLOGUE, EPILOGUE)),
            (load_tiles, (operands, out, TRANSPOSED)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def allocate(source: TensorMap, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = source.block_type.shape
    return gl.allocate_shared_memory(source.dtype, [COUNT, SHAPE[0], SHAPE[1]], source.layout)


@gluon.jit
def grid_of(out: TensorMap) -> gl.tuple:
    return gl.cdiv(out.shape[0], STRIPS * ROWS), gl.cdiv(out.shape[1], COLUMNS)


@gluon.jit
def corner_of(out: TensorMap, index: gl.tensor) -> gl.tuple:
    """Tiles run along the shorter side, whose operand stays in the cache, so that the other is read only once."""
    down, across = grid_of(out)
    shorter = gl.minimum(down, across)
    slow, fast = index // shorter, index % shorter
    row, column = gl.where(across <= down, slow, fast), gl.where(across <= down, fast, slow)
    return row * (STRIPS * ROWS), column * COLUMNS


@gluon.jit
def load_tiles(operands: Channel, out: TensorMap, TRANSPOSED: gl.constexpr) -> None:
    x, weight = operands.sources
    strips, weights = operands.buffers
    down, across = grid_of(out)
    count = 0
    for index in range(gl.program_id(0), down * across, gl.num_programs(0)):
        row, column = corner_of(out, index)
        for depth in range(0, x.shape[1], DEPTH):
            slot = reserve(operands, count)
            full = operands.full.index(slot)
            mbarrier.expect(full, STRIPS * x.block_type.nbytes + weight.block_type.nbytes)
            tma_load(weight, (column, depth) if TRANSPOSED else (depth, column), full, weights.index(slot))
            for strip in gl.static_range(STRIPS):
                tma_load(x, [row + strip * ROWS, depth], full, strips[strip].index(slot))
            count += 1


@gluon.jit
def compute_tiles(
    operands: Channel,
    matrices: gl.tuple,
    blocks: gl.tuple,
    barriers: gl.tuple,
    extras: gl.tuple,
    GROUP: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    PROLOGUE: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    out = matrices[0]
    down, across = grid_of(out)
    if GROUP == SECOND:
        barrier_arrive(TURN_BARRIERS + FIRST, 256)
    for count in range(GROUP, gl.cdiv(down * across - gl.program_id(0), gl.num_programs(0)), 2):
        row, column = corner_of(out, gl.program_id(0) + count * gl.num_programs(0))
        own_blocks, own_barriers = (blocks[GROUP], blocks[GROUP + 2]), (barriers[GROUP], barriers[GROUP + 2])
        tile = Tile(row, column, matrices, own_blocks, own_barriers, count // 2)
        EPILOGUE(tile, multiply_tile(operands, tile, count, GROUP, TRANSPOSED, PROLOGUE), extras)
    tma.store_wait(0)


@gluon.jit
def multiply_tile(
    operands: Channel,
    tile: Tile,
    earlier: gl.tensor,
    GROUP: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    PROLOGUE: gl.constexpr,
) -> gl.tuple:
    """The strips of the program's next tile."""
    steps = gl.cdiv(operands.sources[0].shape[1], DEPTH)
    first = earlier * steps
    barrier_wait(TURN_BARRIERS + GROUP, 256)
    sums = start_step(operands, first, [zeros(COLUMNS) for _ in count_to(STRIPS)], False, TRANSPOSED)
    for count in range(first + 1, first + steps):
        sums = start_step(operands, count, sums, True, TRANSPOSED)
        warpgroup_mma_wait(STRIPS, deps=sums)
        release(operands, count - 1)
        run_prologue(tile, count == first + PROLOGUE_STEP, PROLOGUE)
    barrier_arrive(TURN_BARRIERS + 1 - GROUP, 256)
    run_prologue(tile, steps <= PROLOGUE_STEP, PROLOGUE)
    sums = warpgroup_mma_wait(0, deps=sums)
    release(operands, first + steps - 1)
    return sums


@gluon.jit
def run_prologue(tile: Tile, now: gl.tensor, PROLOGUE: gl.constexpr) -> None:
    if PROLOGUE is not None:  # noqa: SIM102 (one condition is for the compiler, the other for the GPU)
        if now:
            PROLOGUE(tile)


@gluon.jit
def start_step(
    operands: Channel, count: gl.tensor, sums: gl.tuple, ADD: gl.constexpr, TRANSPOSED: gl.constexpr
) -> gl.tuple:
    slot = receive(operands, count)
    strips, weights = operands.buffers
    weight = weights.index(slot).permute((1, 0)) if TRANSPOSED else weights.index(slot)
    return [warpgroup_mma(strips[i].index(slot), weight, sums[i], use_acc=ADD, is_async=True) for i in count_to(STRIPS)]


@gluon.jit
def rows_of(tile: Tile, STRIP: gl.constexpr) -> gl.tensor:
    return tile.row + STRIP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(COLUMNS)))


@gluon.jit
def columns_of(tile: Tile) -> gl.tensor:
    return tile.column + gl.arange(0, COLUMNS, gl.SliceLayout(0, product_layout(COLUMNS)))


@gluon.jit
def store_strip(tile: Tile, target: TensorMap, values: gl.tensor, STRIP: gl.constexpr, BLOCK: gl.constexpr) -> None:
    """Through a block that is free."""
    stage(tile.blocks[BLOCK], values)
    tma_store(target, [tile.row + STRIP * ROWS, tile.column], tile.blocks[BLOCK])
