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
    Task,
    as_operand,
    await_turn,
    begin_task,
    end_task,
    free_operands,
    make_outlet,
    open_turns,
    operand_layout,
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
from flashgpt.kernels.flash.softmax import (
    delta_of,
    finish_gradient,
    load_offset,
    load_statistics,
    logit_gradients,
    probabilities,
    store_delta,
)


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
    out: TensorMap,
    dlse: gl.tensor,
    dq: TensorMap,
    TILES: gl.constexpr,
) -> None:
    """Given `out`, it also computes delta, for itself and for the kernel that follows."""
    own = make_channel((q, dout, out) if TILES.finds_delta else (q, dout), TILES.own_slots * TILES.groups, 1)
    stream = make_stream((k, v), TILES.stages, TILES.groups, STREAM_BARRIERS)
    context = Context(schedule, rules, make_mailbox(TILES.groups), own, (stream,), lse, delta, None)
    extras = (make_outlet(dq, TILES), dlse)
    split_roles(differentiate_tiles, load_tiles, context, extras, TILES)


@gluon.jit
def differentiate_tiles(context: Context, extras: gl.tuple, GROUP: gl.constexpr, TILES: gl.constexpr) -> None:
    outlet, dlse = extras
    open_turns(GROUP, TILES)
    count, streamed = 0, 0
    while next_order(context.mailbox, count) != STOP:
        task = begin_task(context, count, GROUP, TILES)
        walk, statistics = task.walk, statistics_of(context, task, dlse, GROUP, TILES)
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
def statistics_of(context: Context, task: Task, dlse: gl.tensor, GROUP: gl.constexpr, TILES: gl.constexpr) -> gl.tuple:
    rows = rows_of(task, TILES)
    index, inside = row_index(task.sizes, task.tile, task.tile.head, rows), rows < task.tile.q_length
    if TILES.finds_delta:
        offset = load_offset(context.rules, context.lse, index, inside)
        _q, dout, out = own_rows(context, task, task.count, GROUP, TILES)
        if not TILES.in_registers:
            dout, out = dout.load(operand_layout(TILES.step)), out.load(operand_layout(TILES.step))
        total = gl.convert_layout(delta_of(out, dout), rows.type.layout)
        return offset, store_delta(total, context.lse, dlse, context.delta, index, inside)
    else:
        return load_statistics(context.rules, context.lse, context.delta, index, inside)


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
    own = own_rows(context, task, streamed, GROUP, TILES)
    slot = receive(stream, streamed)
    k, v = stream.buffers[0].index(slot), stream.buffers[1].index(slot)
    await_turn(GROUP, TILES)
    products = start_product(own[0], k, None)
    dp = start_product(own[1], v, None)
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
