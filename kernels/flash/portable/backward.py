"""The backward pass: one kernel for the queries' gradient and one for the keys' and values'.

Both recompute the probabilities from the log-sum-exp. Each program owns what it writes, so nothing is added
atomically and every run gives the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashgpt.kernels.flash.band import position_at
from flashgpt.kernels.flash.blocks import load_rows, multiply, store_rows, within
from flashgpt.kernels.flash.gradients import (
    Statistics,
    finish_gradient,
    finish_key_gradients,
    load_statistics,
    logit_gradients,
    probabilities,
)
from flashgpt.kernels.flash.launch import View
from flashgpt.kernels.flash.portable.program import has_tile, open_tile
from flashgpt.kernels.flash.schedule import Schedule, Sizes, Tile, row_index
from flashgpt.kernels.flash.scores import Rows, Rules, drop, score


class Saved(NamedTuple):
    """What the backward kernels read."""

    q: View
    k: View
    v: View
    dout: View
    statistics: Statistics


@triton.jit
def load_queries(
    rules: Rules, saved: Saved, sizes: Sizes, tile: Tile, head: tl.tensor, rows: tl.tensor, TILES: tl.constexpr
) -> tl.tuple:
    q = load_rows(saved.q, tile.batch, head, tile.q_start, tile.q_length, rows, TILES.dim)
    dout = load_rows(saved.dout, tile.batch, head, tile.q_start, tile.q_length, rows, TILES.value_dim)
    index = row_index(sizes, tile, head, rows)
    offset, delta = load_statistics(rules, saved.statistics, index, within(rows, tile.q_length))
    return q, dout, offset, delta


@triton.jit
def load_keys(saved: Saved, tile: Tile, key_head: tl.tensor, rows: tl.tensor, TILES: tl.constexpr) -> tl.tuple:
    k = load_rows(saved.k, tile.batch, key_head, tile.k_start, tile.k_length, rows, TILES.dim)
    return k, load_rows(saved.v, tile.batch, key_head, tile.k_start, tile.k_length, rows, TILES.value_dim)


@triton.jit
def query_step(
    rules: Rules,
    saved: Saved,
    rows: Rows,
    queries: tl.tuple,
    position: tl.tensor,
    bias: tl.tensor,
    TILES: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """For a tile of queries and the keys from `position`: the logits' gradient, its damping, and those keys."""
    q, dout, offset, delta = queries
    tile, offsets = rows.tile, tl.arange(0, TILES.step)
    k, v = load_keys(saved, tile, tile.head // rows.sizes.group, position + offsets, TILES)
    products = multiply(q, k.T, None, TILES)
    scores, damping, site = score(rules, rows, tile.head, position, offsets, products, bias, TILES, EDGE)
    p = probabilities(rules, scores, offset[:, None])
    return logit_gradients(rules, site, p, multiply(dout, v.T, None, TILES), delta[:, None]), damping, k


@triton.jit
def query_gradient_kernel(schedule: Schedule, rules: Rules, saved: Saved, dq_out: View, TILES: tl.constexpr) -> None:
    rules, saved = rules, saved  # see `View`
    if not has_tile(schedule, TILES):
        return
    rows, walk = open_tile(schedule, rules, TILES)
    tile = rows.tile
    queries = load_queries(rules, saved, rows.sizes, tile, tile.head, rows.index, TILES)

    dq = tl.full([TILES.rows, TILES.dim], 0.0, tl.float32)
    for INNER in tl.static_range(2):
        for step in range(walk.edges if INNER else 0, walk.steps if INNER else walk.edges):
            position = position_at(walk, step, TILES.step)
            ds, damping, k = query_step(rules, saved, rows, queries, position, None, TILES, not INNER)
            dq = multiply(ds * damping, k, dq, TILES)
    dq = finish_gradient(schedule, rows.band, dq, rules.scale)
    store_rows(dq_out, tile.batch, tile.head, tile.q_start, tile.q_length, rows.index, dq)


@triton.jit
def key_gradient_kernel(
    schedule: Schedule, rules: Rules, saved: Saved, dk_out: View, dv_out: View, TILES: tl.constexpr
) -> None:
    """Works on transposed scores, keys by queries, so that they feed the next products as they are."""
    rules, saved = rules, saved  # see `View`
    if not has_tile(schedule, TILES):
        return
    rows, walk = open_tile(schedule, rules, TILES)
    sizes, tile, offsets = rows.sizes, rows.tile, tl.arange(0, TILES.step)
    k, v = load_keys(saved, tile, tile.head // sizes.splits, rows.index, TILES)

    dk = tl.full([TILES.rows, TILES.dim], 0.0, tl.float32)
    dv = tl.full([TILES.rows, TILES.value_dim], 0.0, tl.float32)
    for member in range(sizes.group):
        head = tile.head * sizes.group + member
        for INNER in tl.static_range(2):
            for step in range(walk.edges if INNER else 0, walk.steps if INNER else walk.edges):
                position = position_at(walk, step, TILES.step)
                q, dout, offset, delta = load_queries(rules, saved, sizes, tile, head, position + offsets, TILES)
                products = multiply(k, q.T, None, TILES)
                scores, damping, site = score(rules, rows, head, position, offsets, products, None, TILES, not INNER)
                p = probabilities(rules, scores, offset[None, :])
                ds = logit_gradients(rules, site, p, multiply(v, dout.T, None, TILES), delta[None, :])
                dv = multiply(drop(rules, site, p), dout, dv, TILES)
                dk = multiply(ds * damping, q, dk, TILES)
    dk, dv = finish_key_gradients(schedule, rules, rows.band, dk, dv)
    store_rows(dk_out, tile.batch, tile.head, tile.k_start, tile.k_length, rows.index, dk)
    store_rows(dv_out, tile.batch, tile.head, tile.k_start, tile.k_length, rows.index, dv)
