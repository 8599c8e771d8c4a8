"""The gradient of the queries, by a walk like the forward pass's: three products a step and no atomic additions."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from flashgpt.kernels.flash.hopper.channel import make_channel, make_stream, receive, release
from flashgpt.kernels.flash.hopper.intrinsics import STREAM_BARRIERS, compute_now, round_pairs
from flashgpt.kernels.flash.hopper.loader import Context, load_tiles
from flashgpt.kernels.flash.hopper.mailbox import STOP, make_mailbox, next_order
from flashgpt.kernels.flash.hopper.tensor_maps import TensorMap
from flashgpt.kernels.flash.hopper.warpgroup import (
    Outlet,
    Task,
    as_operand,
    await_turn,
    begin_task,
    end_task,
    free_operands,
    make_outlet,
    open_turns,
    own_rows,
    pass_turn,
    rows_of,
    score_step,
    split_roles,
    start_product,
    write_result,
    zeros,
)
from flashgpt.kernels.flash.schedule import Schedule, row_index
from flashgpt.kernels.flash.scores import Rules
from flashgpt.kernels.flash.softmax import finish_gradient, load_statistics, logit_gradients, probabilities


@gluon.jit
def query_gradient_kernel(
    schedule: Schedule,
    rules: Rules,
    q: TensorMap,
    k: TensorMap,
    v: TensorMap,
    dout: TensorMap,
    lse: gl.tensor,
    delta: gl.tensor,
    dq: TensorMap,
    TILES: gl.constexpr,
) -> None:
    own = make_channel((q, dout), TILES.own_slots * TILES.groups, 1)
    stream = make_stream((k, v), TILES.stages, TILES.groups, STREAM_BARRIERS)
    context = Context(schedule, rules, make_mailbox(TILES.groups), own, (stream,), lse, delta, None)
    split_roles(differentiate_tiles, load_tiles, context, make_outlet(dq, TILES), TILES)


@gluon.jit
def differentiate_tiles(context: Context, outlet: Outlet, GROUP: gl.constexpr, TILES: gl.constexpr) -> None:
    open_turns(GROUP, TILES)
    count, streamed = 0, 0
    while next_order(context.mailbox, count) != STOP:
        task = begin_task(context, count, GROUP, TILES)
        rows, walk = rows_of(task, TILES), task.walk
        index = row_index(task.sizes, task.tile, task.tile.head, rows)
        statistics = load_statistics(context.rules, context.lse, context.delta, index, rows < task.tile.q_length)
        dq = zeros(outlet.target.block_type.shape[4])
        for step in range(walk.edges):
            dq = take_step(context, task, statistics, dq, step, streamed + step, GROUP, TILES, True)
        for step in range(walk.edges, walk.steps):
            dq = take_step(context, task, statistics, dq, step, streamed + step, GROUP, TILES, False)
        free_operands(context, task, TILES)
        write_result(context, task, outlet, finish_gradient(dq, context.rules.scale, task.band), 0, GROUP, TILES)
        end_task(context, task, TILES)
        release(context.mailbox, count)
        count, streamed = count + 1, streamed + walk.steps
    tma.store_wait(0)


@gluon.jit
def take_step(
    context: Context,
    task: Task,
    statistics: gl.tuple,
    dq: gl.tensor,
    step: gl.tensor,
    streamed: gl.tensor,
    GROUP: gl.constexpr,
    TILES: gl.constexpr,
    EDGE: gl.constexpr,
) -> gl.tensor:
    stream = context.streams[0]
    offset, delta = statistics
    q, dout = own_rows(context, task, streamed, GROUP, TILES)
    slot = receive(stream, streamed)
    k, v = stream.buffers[0].index(slot), stream.buffers[1].index(slot)
    await_turn(GROUP, TILES)
    products = start_product(q, k, None)
    dp = start_product(dout, v, None)
    pass_turn(GROUP, TILES)

    products = warpgroup_mma_wait(1, deps=[products])
    scores, damping, site = score_step(context, task, task.tile.head, step, products, TILES, EDGE)
    p = probabilities(context.rules, scores, offset[:, None]) * damping
    if TILES.pin:
        compute_now(p, streamed)
    dp = warpgroup_mma_wait(0, deps=[dp])
    ds = as_operand(round_pairs(logit_gradients(context.rules, site, p, dp, delta[:, None]), k.dtype), k)
    dq, ds = warpgroup_mma_wait(0, deps=[warpgroup_mma(ds, k, dq, is_async=True), ds])
    release(stream, streamed)
    return dq
