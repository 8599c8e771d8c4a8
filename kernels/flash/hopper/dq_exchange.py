"""A tile of keys' share of the queries' gradient, dS K, which sums over the keys of both warpgroups.

Each warpgroup puts its half of dS in shared memory and computes 64 x 64 of the product from both halves, which TMA
adds to a sum in fp32. It does so one step late, so that neither has to wait for the other.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from flashgpt.kernels.flash.band import position_at
from flashgpt.kernels.flash.hopper.channel import release
from flashgpt.kernels.flash.hopper.intrinsics import (
    SPARE_BARRIERS,
    barrier_arrive,
    barrier_wait,
    reinterpret,
    sync_warps,
    tma_add,
)
from flashgpt.kernels.flash.hopper.loader import Context
from flashgpt.kernels.flash.hopper.products import zeros
from flashgpt.kernels.flash.hopper.tensor_maps import TensorMap, allocate_blocks, block_layout, coordinates, place_of
from flashgpt.kernels.flash.hopper.warpgroup import Outlet, Task, await_stores, own_rows


class Exchange(NamedTuple):
    ds: Any  # two steps of two halves
    target: Any
    staging: Any


@gluon.jit
def make_exchange(target: TensorMap, k: TensorMap, TILES: gl.constexpr) -> Exchange:
    ds = gl.allocate_shared_memory(k.dtype, [4, 64, TILES.step], block_layout(TILES.step, 16))
    return Exchange(ds, target, (allocate_blocks(target, 1), allocate_blocks(target, 1)))


@gluon.jit
def lend_staging(exchange: Exchange, target: TensorMap) -> Outlet:
    """Let another result leave through the same shared memory."""
    DIM: gl.constexpr = target.block_type.shape[4]
    LAYOUT: gl.constexpr = block_layout(DIM, 16)
    blocks = [reinterpret(block, target.dtype, [128 // DIM, 64, DIM], LAYOUT).index(0) for block in exchange.staging]
    return Outlet(target, blocks)


@gluon.jit
def half_of(count: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    return 2 * (count & 1) + GROUP


@gluon.jit
def write_ds(exchange: Exchange, ds: gl.tensor, count: gl.tensor, GROUP: gl.constexpr) -> None:
    """The slot is free: the other warpgroup published the step before only after it had read the one before that."""
    exchange.ds.index(half_of(count, GROUP)).store(ds)


@gluon.jit
def publish_ds(count: gl.tensor, GROUP: gl.constexpr) -> None:
    barrier_arrive(SPARE_BARRIERS + half_of(count, GROUP), 256)


@gluon.jit
def start_dq(
    context: Context, task: Task, exchange: Exchange, count: gl.tensor, GROUP: gl.constexpr, TILES: gl.constexpr
) -> gl.tensor:
    """The block of dq is 64 x 128 or 128 x 64, and is halved along its longer side.

    It is computed transposed, because that way round it reaches shared memory without bank conflicts.
    """
    barrier_wait(SPARE_BARRIERS + half_of(count, 1 - GROUP), 256)
    dq = zeros(64)
    for half in gl.static_range(2):
        ds = exchange.ds.index(half_of(count, half))
        k = own_rows(context, task, count, half, TILES)[0][0]
        if k.shape[1] > 64:
            k = k.slice(64 * GROUP, 64, dim=1)
        else:
            ds = ds.slice(64 * GROUP, 64, dim=1)
        dq = warpgroup_mma(k.permute((1, 0)), ds, dq, use_acc=half > 0, is_async=True)
    return dq


@gluon.jit
def stage_dq(exchange: Exchange, dq: gl.tensor, GROUP: gl.constexpr) -> None:
    await_stores()
    exchange.staging[GROUP].index(0).store(dq.T)


@gluon.jit
def send_dq(
    task: Task, exchange: Exchange, head: gl.tensor, step: gl.tensor, GROUP: gl.constexpr, TILES: gl.constexpr
) -> None:
    """Add the staged share of `step` to the sum. The later this comes, the less the fence has to wait for."""
    if step >= 0:
        ROW: gl.constexpr = 64 * GROUP if TILES.step > 64 else 0
        place = place_of(task.tile, head, position_at(task.walk, step, TILES.step) + ROW, 64 * GROUP - ROW, False)
        fence_async_shared()
        sync_warps()
        tma_add(exchange.target, coordinates(exchange.target, place), exchange.staging[GROUP].index(0))


@gluon.jit
def flush_dq(
    context: Context,
    task: Task,
    exchange: Exchange,
    head: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    """The shares of the last two steps."""
    dq = start_dq(context, task, exchange, count, GROUP, TILES)
    send_dq(task, exchange, head, task.walk.steps - 2, GROUP, TILES)
    stage_dq(exchange, warpgroup_mma_wait(0, deps=[dq]), GROUP)
    send_dq(task, exchange, head, task.walk.steps - 1, GROUP, TILES)


@gluon.jit
def release_keys(context: Context, task: Task, GROUP: gl.constexpr) -> None:
    """Both warpgroups have read both halves of the keys."""
    for half in gl.static_range(2):
        release(context.own, task.own_count - GROUP + half)
