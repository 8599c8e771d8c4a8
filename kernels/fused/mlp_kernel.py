"""A matrix product for Hopper that applies GELU, or its slope, to each tile before the tile leaves the registers.

One warp feeds a ring of shared memory. Two warpgroups take alternate tiles, and take turns on the tensor cores: while
one multiplies, the other finishes its last tile and stores it.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from flashgpt.kernels.flash import current
from flashgpt.kernels.flash.hopper.channel import Channel, make_barriers, receive, release, reserve
from flashgpt.kernels.flash.hopper.intrinsics import (
    STREAM_BARRIERS,
    TURN_BARRIERS,
    barrier_arrive,
    barrier_wait,
    tma_load,
    tma_store,
)
from flashgpt.kernels.flash.hopper.tensor_maps import TensorMap, block_layout
from flashgpt.kernels.flash.hopper.warpgroup import await_stores, product_layout, stage, zeros
from flashgpt.kernels.flash.launch import cdiv, launch
from flashgpt.kernels.flash.platform import platform_of
from flashgpt.kernels.flash.scores import LOG2_E

TILE = gl.constexpr(128)
HALF = gl.constexpr(64)  # the rows of one product instruction
DEPTH = gl.constexpr(64)  # of one step
SLOTS = gl.constexpr(5)  # with the staging blocks, all of shared memory
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # the warpgroups


class Job(NamedTuple):
    operands: Channel
    out: Any
    slope: Any
    bias: Any
    staging: Any  # two blocks of HALF x TILE for each warpgroup
    slopes_landed: Any  # a barrier for each warpgroup


def gelu_of_product(x: Tensor, weight: Tensor, bias: Tensor | None, approximate: str) -> tuple[Tensor, Tensor]:
    """GELU and its slope, at `x @ weight.T + bias`."""
    out, slope = (x.new_empty((*x.shape[:-1], len(weight))) for _ in range(2))
    multiply(x, describe(weight, TILE, DEPTH), out, slope, bias, approximate)
    return out, slope


def slope_times_product(slope: Tensor, dy: Tensor, weight: Tensor) -> Tensor:
    """`slope * (dy @ weight)`."""
    out = slope.new_empty(slope.shape)
    multiply(dy, describe(weight, DEPTH, TILE), out, slope, None, "backward")
    return out


def multiply(x: Tensor, weight: TensorDescriptor, out: Tensor, slope: Tensor, bias: Tensor | None, mode: str) -> None:
    results = describe(out, HALF, TILE), describe(slope, HALF, TILE)
    tiles = math.prod(cdiv(size, TILE.value) for size in results[0].shape)
    with current(x.device):
        programs = min(tiles, platform_of(x.device).processors)
        launch(product_kernel, programs, describe(x, TILE, DEPTH), weight, *results, bias, mode, maxnreg=168)


def describe(x: Tensor, rows: gl.constexpr, columns: gl.constexpr) -> TensorDescriptor:
    block = [rows.value, columns.value]
    return TensorDescriptor.from_tensor(x.flatten(0, -2).contiguous(), block, block_layout(columns.value, 16))


@gluon.jit
def product_kernel(
    x: TensorMap, weight: TensorMap, out: TensorMap, slope: TensorMap, bias: gl.tensor, MODE: gl.constexpr
) -> None:
    """`MODE` is "backward", or else the forward pass's `approximate`."""
    buffers = allocate(x, SLOTS), allocate(weight, SLOTS)
    operands = Channel((x, weight), buffers, make_barriers(SLOTS, 1), (STREAM_BARRIERS, 128 + 32))
    job = Job(operands, out, slope, () if bias is None else (bias,), allocate(out, 4), make_barriers(2, 1))
    gl.warp_specialize(
        [(compute_tiles, (job, FIRST, MODE)), (compute_tiles, (job, SECOND, MODE)), (load_tiles, (job, MODE))],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def allocate(source: TensorMap, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = source.block_type.shape
    return gl.allocate_shared_memory(source.dtype, [COUNT, SHAPE[0], SHAPE[1]], source.layout)


@gluon.jit
def count_tiles(job: Job) -> gl.tensor:
    return gl.cdiv(job.out.shape[0], TILE) * gl.cdiv(job.out.shape[1], TILE)


@gluon.jit
def corner_of(job: Job, tile: gl.tensor) -> gl.tuple:
    across = gl.cdiv(job.out.shape[1], TILE)
    return tile // across * TILE, tile % across * TILE


@gluon.jit
def load_tiles(job: Job, MODE: gl.constexpr) -> None:
    x, weight = job.operands.sources
    count = 0
    for tile in range(gl.program_id(0), count_tiles(job), gl.num_programs(0)):
        row, column = corner_of(job, tile)
        for depth in range(0, x.shape[1], DEPTH):
            slot = reserve(job.operands, count)
            full = job.operands.full.index(slot)
            mbarrier.expect(full, x.block_type.nbytes + weight.block_type.nbytes)
            tma_load(x, [row, depth], full, job.operands.buffers[0].index(slot))
            corner = (depth, column) if MODE == "backward" else (column, depth)
            tma_load(weight, corner, full, job.operands.buffers[1].index(slot))
            count += 1


@gluon.jit
def compute_tiles(job: Job, GROUP: gl.constexpr, MODE: gl.constexpr) -> None:
    blocks = job.staging.index(2 * GROUP), job.staging.index(2 * GROUP + 1)
    landed = job.slopes_landed.index(GROUP)
    if GROUP == 1:
        barrier_arrive(TURN_BARRIERS, 256)
    for tile in range(gl.program_id(0) + GROUP * gl.num_programs(0), count_tiles(job), 2 * gl.num_programs(0)):
        row, column = corner_of(job, tile)
        earlier = tile // gl.num_programs(0)  # of this program's tiles
        if MODE == "backward":
            await_stores()
            mbarrier.expect(landed, 2 * job.slope.block_type.nbytes)
            for half in gl.static_range(2):
                tma_load(job.slope, [row + half * HALF, column], landed, blocks[half])
        products = multiply_tile(job, earlier, GROUP, MODE)

        if MODE == "backward":
            mbarrier.wait(landed, earlier // 2 & 1)
            for half in gl.static_range(2):
                stage(blocks[half], products[half] * blocks[half].load(product_layout(TILE)).to(gl.float32))
                tma_store(job.out, [row + half * HALF, column], blocks[half])
        else:
            for half in gl.static_range(2):
                value, slope = gelu(add_bias(job, products[half], column), MODE)
                value, slope = value.to(job.out.dtype), slope.to(job.out.dtype)
                await_stores()
                blocks[0].store(value)
                stage(blocks[1], slope)
                tma_store(job.out, [row + half * HALF, column], blocks[0])
                tma_store(job.slope, [row + half * HALF, column], blocks[1])
    tma.store_wait(0)


@gluon.jit
def multiply_tile(job: Job, earlier_tiles: gl.tensor, GROUP: gl.constexpr, MODE: gl.constexpr) -> gl.tuple:
    """The upper and the lower half of the program's next tile."""
    steps = gl.cdiv(job.operands.sources[0].shape[1], DEPTH)
    first = earlier_tiles * steps
    barrier_wait(TURN_BARRIERS + GROUP, 256)
    upper, lower = start_step(job, first, zeros(TILE), zeros(TILE), False, MODE)
    for count in range(first + 1, first + steps):
        upper, lower = start_step(job, count, upper, lower, True, MODE)
        warpgroup_mma_wait(2, deps=[upper, lower])
        release(job.operands, count - 1)
    barrier_arrive(TURN_BARRIERS + 1 - GROUP, 256)
    upper, lower = warpgroup_mma_wait(0, deps=[upper, lower])
    release(job.operands, first + steps - 1)
    return upper, lower


@gluon.jit
def start_step(
    job: Job, count: gl.tensor, upper: gl.tensor, lower: gl.tensor, ADD: gl.constexpr, MODE: gl.constexpr
) -> gl.tuple:
    slot = receive(job.operands, count)
    x, weight = job.operands.buffers[0].index(slot), job.operands.buffers[1].index(slot)
    right = weight if MODE == "backward" else weight.permute((1, 0))
    upper = warpgroup_mma(x.slice(0, HALF), right, upper, use_acc=ADD, is_async=True)
    return upper, warpgroup_mma(x.slice(HALF, HALF), right, lower, use_acc=ADD, is_async=True)


@gluon.jit
def add_bias(job: Job, x: gl.tensor, first: gl.tensor) -> gl.tensor:
    if len(job.bias) > 0:
        column = first + gl.arange(0, TILE, gl.SliceLayout(0, product_layout(TILE)))
        x += gl.load(job.bias[0] + column, column < job.out.shape[1], 0.0)[None, :]
    return x


@gluon.jit
def gelu(x: gl.tensor, APPROXIMATE: gl.constexpr) -> gl.tuple:
    """GELU is `x * gate(x)`. Returns it and its slope."""
    square = x * x
    if APPROXIMATE == "tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2u
        LINEAR: gl.constexpr = 1.5957691216057308  # 2 * sqrt(2 / pi)
        CUBIC: gl.constexpr = 0.044715 * LINEAR
        gate = reciprocal(1 + gl.exp2(x * (square * (-CUBIC * LOG2_E) - LINEAR * LOG2_E)))
        density = (gate - gate * gate) * (square * (3 * CUBIC) + LINEAR)
    else:  # the normal distribution's tail, by Abramowitz and Stegun's formula 26.2.17, which is good to 7.5e-8
        density = gl.exp2(square * (-0.5 * LOG2_E) - 1.3257480647361592)  # log2(sqrt(2 * pi))
        t = reciprocal(1 + 0.2316419 * gl.abs(x))
        series = 0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
        tail = density * t * series
        gate = gl.where(x < 0, tail, 1 - tail)
    return x * gate, gate + x * density


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1)
