"""What the warpgroups of all Hopper kernels share. A warpgroup is four warps; it owns 64 rows of the tile."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from flashgpt.kernels.flash.band import Band, Walk, band_of, position_at, reach_of, walk_of
from flashgpt.kernels.flash.blocks import address_in
from flashgpt.kernels.flash.hopper.channel import Channel, make_channel, operands_in, receive, release, slot_of
from flashgpt.kernels.flash.hopper.intrinsics import count_to, sync_warps, tma_store
from flashgpt.kernels.flash.hopper.loader import Context
from flashgpt.kernels.flash.hopper.mailbox import read_tile
from flashgpt.kernels.flash.hopper.products import operand_layout, product_layout
from flashgpt.kernels.flash.hopper.tensor_maps import TensorMap, allocate_blocks, coordinates, place_of
from flashgpt.kernels.flash.schedule import Sizes, Tile, sizes_of
from flashgpt.kernels.flash.scores import Rows, Site, score


class Task(NamedTuple):
    """A warpgroup's share of a tile."""

    sizes: Sizes
    tile: Tile
    band: Band
    walk: Walk
    first: Any
    count: Any  # of tiles before this one
    own_count: Any  # of its message in the `own` channel
    operands: Any  # that message, where it is kept in registers


class Outlet(NamedTuple):
    target: Any  # a tensor map or, for fp32, a `View`
    staging: Any  # a block for each warpgroup; without, results leave through the slots of the own rows


@builtin
def split_roles(work: Any, load: Any, context: Any, outlets: Any, tiles: Any, _semantic: Any, _generator: Any) -> None:
    """Run `work` on each warpgroup and `load` on one more warp, which gives its registers to the others."""
    choice = tiles.value
    roles = [(work, (context, outlets, gl.constexpr(group), tiles)) for group in range(choice.groups)]
    workers = choice.groups - 1  # the first warpgroup is the program's own
    gl.warp_specialize(
        [*roles, (load, (context, tiles))],
        [4] * workers + [1],
        [choice.registers] * workers + [choice.loader_registers],
        _semantic=_semantic,
        _generator=_generator,
    )


@gluon.jit
def begin_task(context: Context, count: gl.tensor, GROUP: gl.constexpr, TILES: gl.constexpr) -> Task:
    sizes, tile = sizes_of(context.schedule), read_tile(context.mailbox, count)
    band = band_of(sizes, tile, context.rules.horizons, TILES.by_keys)
    walk = walk_of(band, tile.first, TILES.rows, TILES.step)
    own_count = count * TILES.groups + GROUP
    slot = receive(context.own, own_count)
    if TILES.in_registers:
        operands = [(x[0].load(operand_layout(TILES.step)),) for x in operands_in(context.own, slot)]
        sync_warps()
        release(context.own, own_count)
    else:
        operands = []
    return Task(sizes, tile, band, walk, tile.first + 64 * GROUP, count, own_count, operands)


@gluon.jit
def own_rows(context: Context, task: Task, streamed: gl.tensor, GROUP: gl.constexpr, TILES: gl.constexpr) -> gl.tuple:
    """The rows of warpgroup GROUP, as operands for a step."""
    if TILES.in_registers:
        return task.operands
    else:
        slot = slot_of(context.own, task.count * TILES.groups) + GROUP
        if not TILES.keeps_addresses:
            slot += streamed >> 31  # a zero that the compiler cannot see
        return operands_in(context.own, slot)


@gluon.jit
def free_operands(context: Context, task: Task, TILES: gl.constexpr) -> None:
    """Let the next tile's rows in, unless that has happened or results still have to leave through the slot."""
    if TILES.staged and not TILES.in_registers:
        release(context.own, task.own_count)


@gluon.jit
def rows_of(task: Task, TILES: gl.constexpr) -> gl.tensor:
    return task.first + gl.arange(0, 64, gl.SliceLayout(1, product_layout(TILES.step)))


@gluon.jit
def is_hidden(task: Task, step: gl.tensor, TILES: gl.constexpr) -> gl.tensor:
    """Whether a step at the band's edge is there only for the rows of another warpgroup."""
    if TILES.groups == 1 or TILES.streams_matrix or TILES.adds_dq:
        return False
    else:
        start, stop = reach_of(task.band, task.first, task.first + 63)
        position = position_at(task.walk, step, TILES.step)
        return (position >= stop) | (position + TILES.step <= start) | (task.first >= task.band.own_length)


@gluon.jit
def skip_step(context: Context, streamed: gl.tensor) -> None:
    for i in gl.static_range(len(context.streams)):
        receive(context.streams[i], streamed)
        release(context.streams[i], streamed)


@gluon.jit
def score_step(
    context: Context,
    task: Task,
    head: gl.tensor,
    step: gl.tensor,
    streamed: gl.tensor,
    products: gl.tensor,
    GROUP: gl.constexpr,
    TILES: gl.constexpr,
    EDGE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, Site]:
    """The scores of a step, their damping and their site."""
    rows = Rows(task.sizes, task.tile, task.band, rows_of(task, TILES))
    offsets = gl.arange(0, TILES.step, gl.SliceLayout(0, product_layout(TILES.step)))
    matrix = take_matrix(context.matrix, streamed, GROUP, TILES) if TILES.streams_matrix else None
    position = position_at(task.walk, step, TILES.step)
    return score(context.rules, rows, head, position, offsets, products, matrix, TILES, EDGE)


@gluon.jit
def make_matrix_channel(matrix: TensorMap, TILES: gl.constexpr) -> gl.tuple:
    return make_channel((matrix,), 2, TILES.groups, 1) if TILES.streams_matrix else ()


@gluon.jit
def take_matrix(channel: Channel, streamed: gl.tensor, GROUP: gl.constexpr, TILES: gl.constexpr) -> gl.tensor:
    block = channel.buffers[0].index(receive(channel, streamed))
    share = block.slice(64 * GROUP, 64, dim=1).permute((1, 0)) if TILES.by_keys else block.slice(64 * GROUP, 64)
    values = share.load(product_layout(TILES.step))
    release(channel, streamed)
    return values


@gluon.jit
def make_outlet(target: TensorMap, TILES: gl.constexpr) -> Outlet:
    BLOCKS: gl.constexpr = TILES.groups if TILES.staged and TILES.parts == 1 else 0
    return Outlet(target, [allocate_blocks(target, 1).index(0) for _ in count_to(BLOCKS)])


@gluon.jit
def await_stores() -> None:
    """Until TMA has read all that this warpgroup gave it."""
    tma.store_wait(0)
    sync_warps()


@gluon.jit
def stage(buffer: gl.shared_memory_descriptor, values: gl.tensor) -> None:
    """Put values where TMA or the tensor cores can read them."""
    buffer.store(values.to(buffer.dtype))
    fence_async_shared()
    sync_warps()


@gluon.jit
def write_result(
    context: Context,
    task: Task,
    outlet: Outlet,
    values: gl.tensor,
    GROUP: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    tile, target = task.tile, outlet.target
    if TILES.parts > 1:  # four threads hold 32 bytes of a row, which is enough to store them well
        start, length = (tile.k_start, tile.k_length) if TILES.by_keys else (tile.q_start, tile.q_length)
        rows = task.first + gl.arange(0, 64, gl.SliceLayout(1, values.type.layout))[:, None]
        columns = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
        inside = (rows < length) & (columns < target.columns)
        gl.store(address_in(target, tile.batch, tile.head, start + rows, columns), values, inside)
    else:
        if TILES.staged:
            buffer = outlet.staging[GROUP]
        else:
            buffer = context.own.buffers[0].index(slot_of(context.own, task.own_count))
        await_stores()
        stage(buffer, values)
        tma_store(target, coordinates(target, place_of(tile, tile.head, task.first, 0, TILES.by_keys)), buffer)


@gluon.jit
def end_task(context: Context, task: Task, TILES: gl.constexpr) -> None:
    if not TILES.staged:
        await_stores()
        release(context.own, task.own_count)
