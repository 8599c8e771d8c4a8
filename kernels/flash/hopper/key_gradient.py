"""The gradients of the keys and values, on transposed scores: four products a step.

Over long walks the kernel also adds its share to the queries' gradient (see `dq_exchange`), which takes one more
product a step where a kernel of its own takes three.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from flashgpt.kernels.flash.gradients import Statistics, finish_key_gradients, logit_gradients, probabilities
from flashgpt.kernels.flash.hopper.channel import make_channel, make_stream, operands_in, receive, release
from flashgpt.kernels.flash.hopper.dq_exchange import (
    Exchange,
    flush_dq,
    lend_staging,
    make_exchange,
    publish_ds,
    release_keys,
    send_dq,
    stage_dq,
    start_dq,
    write_ds,
)
from flashgpt.kernels.flash.hopper.intrinsics import STREAM_BARRIERS, count_to
from flashgpt.kernels.flash.hopper.loader import Context, load_tiles
from flashgpt.kernels.flash.hopper.mailbox import PLAIN, STOP, make_mailbox, next_order
from flashgpt.kernels.flash.hopper.products import (
    as_operand,
    finish_sum,
    operand_layout,
    product_layout,
    round_like,
    start_product,
    start_sum,
    zeros,
)
from flashgpt.kernels.flash.hopper.tensor_maps import TensorMap
from flashgpt.kernels.flash.hopper.warpgroup import (
    Outlet,
    Task,
    begin_task,
    end_task,
    free_operands,
    is_hidden,
    make_matrix_channel,
    make_outlet,
    own_rows,
    score_step,
    skip_step,
    split_roles,
    write_result,
)
from flashgpt.kernels.flash.launch import await_earlier_kernels
from flashgpt.kernels.flash.schedule import Schedule
from flashgpt.kernels.flash.scores import Rules, drop


class Outlets(NamedTuple):
    dk: Outlet
    dv: Outlet
    dq: Any  # an `Exchange`, if the kernel adds to dq


class State(NamedTuple):
    dk: Any
    dv: Any
    streamed: Any


@gluon.jit
def key_gradient_kernel(
    schedule: Schedule,
    rules: Rules,
    statistics: Statistics,
    q: TensorMap,
    k: TensorMap,
    v: TensorMap,
    matrix: TensorMap,
    dout: TensorMap,
    folded: TensorMap,
    dk: TensorMap,
    dv: TensorMap,
    dq_sum: TensorMap,
    TILES: gl.constexpr,
) -> None:
    READERS: gl.constexpr = TILES.groups if TILES.adds_dq else 1
    own = make_channel((k, v) if TILES.gives_dk else (k,), TILES.own_slots * TILES.groups, READERS, TILES.parts)
    stream = make_stream((q, dout, folded) if TILES.folds else (q, dout), STREAM_BARRIERS, TILES)
    slots = [
        gl.allocate_shared_memory(gl.float32, [TILES.stages, TILES.step], PLAIN)
        for _ in count_to(0 if TILES.folds else 2)
    ]
    context = Context(
        schedule,
        rules,
        make_mailbox(TILES.groups),
        own,
        (stream,),
        make_matrix_channel(matrix, TILES),
        statistics,
        slots,
    )
    if TILES.adds_dq:
        exchange = make_exchange(dq_sum, k, TILES)
        outlet = lend_staging(exchange, dk)
    else:
        exchange, outlet = (), make_outlet(dk, TILES)
    outlets = Outlets(outlet, Outlet(dv, outlet.staging), exchange)
    await_earlier_kernels()
    split_roles(differentiate_tiles, load_tiles, context, outlets, TILES)


@gluon.jit
def differentiate_tiles(context: Context, outlets: Outlets, GROUP: gl.constexpr, TILES: gl.constexpr) -> None:
    count, streamed = 0, 0
    while next_order(context.mailbox, count) != STOP:
        task = begin_task(context, count, GROUP, TILES)
        nothing = zeros(context.own.buffers[0].shape[2])
        state = State(nothing, nothing, streamed)
        for member in range(task.sizes.group):
            head = task.tile.head * task.sizes.group + member
            state = walk_head(context, task, outlets.dq, state, head, GROUP, TILES)
        if TILES.adds_dq:
            release_keys(context, task, GROUP)
        else:
            free_operands(context, task, TILES)
        dk, dv = finish_key_gradients(context.schedule, context.rules, task.band, state.dk, state.dv)
        if TILES.gives_dv:
            write_result(context, task, outlets.dv, dv, GROUP, TILES)
        if TILES.gives_dk:
            write_result(context, task, outlets.dk, dk, GROUP, TILES)
        end_task(context, task, TILES)
        release(context.mailbox, count)
        count, streamed = count + 1, state.streamed
    tma.store_wait(0)


@gluon.jit
def walk_head(
    context: Context,
    task: Task,
    exchange: Exchange,
    state: State,
    head: gl.tensor,
    GROUP: gl.constexpr,
    TILES: gl.constexpr,
) -> State:
    walk = task.walk
    done, edges = 0, walk.edges
    if TILES.adds_dq:
        state = take_step(context, task, exchange, state, head, 0, GROUP, TILES, True, True)
        # Rows past the last key are not written, but would reach dq unless every step hides them.
        done, edges = 1, gl.where(task.first + 64 > task.tile.k_length, walk.steps, gl.maximum(walk.edges, 1))
    for step in range(done, edges):
        if is_hidden(task, step, TILES):
            skip_step(context, state.streamed)
            state = State(state.dk, state.dv, state.streamed + 1)
        else:
            state = take_step(context, task, exchange, state, head, step, GROUP, TILES, True, False)
    for step in range(edges, walk.steps):
        state = take_step(context, task, exchange, state, head, step, GROUP, TILES, False, False)
    if TILES.adds_dq:
        flush_dq(context, task, exchange, head, state.streamed - 1, GROUP, TILES)
    return state


@gluon.jit
def add_folded(products: gl.tensor, folded: gl.shared_memory_descriptor, FIRST: gl.constexpr) -> gl.tensor:
    """Add to every row the four numbers from column FIRST of each query, as a product with ones and zeros.

    Reading the numbers into each thread would take four times the bandwidth of shared memory, which is the bottleneck.
    """
    LAYOUT: gl.constexpr = operand_layout(folded.shape[0])
    column = gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))[None, :] + gl.zeros([64, 16], gl.int32, LAYOUT)
    ones = gl.where(column // 4 == FIRST // 4, 1.0, 0.0).to(folded.dtype)
    return warpgroup_mma(ones, folded.permute((1, 0)), products, is_async=True)


@gluon.jit
def read_statistic(context: Context, WHICH: gl.constexpr, slot: gl.tensor, TILES: gl.constexpr) -> gl.tensor:
    """Each query's offset or delta, unless the products hold them already."""
    if TILES.folds:
        return 0.0
    else:
        return context.statistics_slots[WHICH].index(slot).load(gl.SliceLayout(0, product_layout(TILES.step)))[None, :]


@gluon.jit
def take_step(
    context: Context,
    task: Task,
    exchange: Exchange,
    state: State,
    head: gl.tensor,
    step: gl.tensor,
    GROUP: gl.constexpr,
    TILES: gl.constexpr,
    EDGE: gl.constexpr,
    FIRST: gl.constexpr,
) -> State:
    rules, stream = context.rules, context.streams[0]
    dk, dv, streamed = state
    own = own_rows(context, task, streamed, GROUP, TILES)
    slot = receive(stream, streamed)
    q, dout = operands_in(stream, slot)[:2]
    products = start_product(own[0], q, TILES)
    if TILES.folds:
        products = add_folded(products, stream.buffers[2].index(slot), 0)
    if TILES.gives_dk:
        dp = start_product(own[1], dout, TILES)
        if TILES.folds:
            dp = add_folded(dp, stream.buffers[2].index(slot), 4)
    if TILES.adds_dq and not FIRST:
        send_dq(task, exchange, head, step - 2, GROUP, TILES)

    products = warpgroup_mma_wait((TILES.pieces + TILES.folds) * TILES.gives_dk, deps=[products])
    scores, damping, site = score_step(context, task, head, step, streamed, products, GROUP, TILES, EDGE)
    p = probabilities(rules, scores, read_statistic(context, 0, slot, TILES))
    if TILES.gives_dk:
        delta = read_statistic(context, 1, slot, TILES)
        dp = warpgroup_mma_wait(0, deps=[dp])
        ds = logit_gradients(rules, site, p, dp, delta) * damping
        ds = as_operand(round_like(ds, q), q)
    if TILES.gives_dv:
        kept = as_operand(round_like(drop(rules, site, p), dout), dout)

    if TILES.adds_dq and not FIRST:
        dq = start_dq(context, task, exchange, streamed - 1, GROUP, TILES)
    if TILES.gives_dv:
        started_dv = start_sum(dv, kept, dout)
    if TILES.adds_dq:
        write_ds(exchange, ds[0], streamed, GROUP)
    if TILES.gives_dk:
        started_dk = start_sum(dk, ds, q)
    if TILES.adds_dq:
        fence_async_shared()
        if not FIRST:
            dq = warpgroup_mma_wait(2, deps=[dq])
        publish_ds(streamed, GROUP)
        if not FIRST:
            stage_dq(exchange, dq, GROUP)
    if TILES.gives_dv:
        dv = finish_sum(started_dv, TILES.sum_pieces * TILES.gives_dk)
    if TILES.gives_dk:
        dk = finish_sum(started_dk, 0)
    release(stream, streamed)
    return State(dk, dv, streamed + 1)
