"""From products of queries and keys to scores: scale, softcap, bias, ALiBi, mask, and what dropout drops."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashgpt.kernels.flash.band import Band, hide_outside
from flashgpt.kernels.flash.blocks import address_in
from flashgpt.kernels.flash.dropout import Dropout, dropout_of, hash_of, scramble, zero_dropped
from flashgpt.kernels.flash.horizon import find_horizons
from flashgpt.kernels.flash.launch import View, broadcast_view
from flashgpt.kernels.flash.schedule import Sizes, Tile
from flashgpt.kernels.problem import Problem

LOG2_E = tl.constexpr(1.4426950408889634)


class Rules(NamedTuple):
    """The options that act on scores. One that is None compiles to nothing.

    A logit is `unit` times a score. The last positive factor is left to `unit`, which the exponential takes for free.
    """

    scale: Any
    inside_tanh: Any
    before_bias: Any
    unit: Any
    bias: View | None
    mask: View | None
    has_rows: int | None  # set if one of the two differs from query to query, as padding does not
    slopes: Any
    slope_stride: Any
    horizons: Any  # from `find_horizons`
    sinks: Any
    dropout: Dropout | None
    has_left: int | None  # set if the window ends on the left


class Rows(NamedTuple):
    """The rows that a program or a warpgroup owns, with all that says where they are."""

    sizes: Sizes
    tile: Tile
    band: Band
    index: Any  # of each row, from the start of the sequence


class Site(NamedTuple):
    """Where a block of scores stands in the tensors. `head`, `queries` and `keys` broadcast against it."""

    sizes: Sizes
    tile: Tile
    head: Any
    queries: Any
    keys: Any
    hashes: Any  # of the rows and of the columns, if there is dropout


def rules_of(problem: Problem) -> Rules:
    bias, mask, slopes, softcap = problem.bias, problem.mask, problem.alibi_slopes, problem.softcap
    factor = problem.scale if softcap is None else softcap
    deferred = bias is None and 1e-15 < factor < 1e15
    return Rules(
        problem.scale,
        None if softcap is None else problem.scale / softcap,
        None if deferred else factor,
        factor if deferred else 1.0,
        None if bias is None else broadcast_view(bias),
        None if mask is None else broadcast_view(mask),
        1 if any(x is not None and x.shape[2] > 1 and x.stride(2) for x in (bias, mask)) else None,
        slopes,
        None if slopes is None else slopes.shape[1] * (slopes.shape[0] > 1),
        find_horizons(problem),
        problem.sinks,
        dropout_of(problem.dropout, problem.seed),
        None if problem.left is None else 1,
    )


@triton.jit
def score(
    rules: Rules,
    rows: Rows,
    head: tl.tensor,
    position: tl.tensor,
    offsets: tl.tensor,
    products: tl.tensor,
    matrix: tl.tensor,
    TILES: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, Site]:
    """Scores of `rows` with the indices `position + offsets`, the softcap's share of their gradient, and their site.

    `matrix` is the block of the bias, or of the mask if there is no bias, or None if the caller does not have it.
    """
    sizes, tile = rows.sizes, rows.tile
    if TILES.by_keys:
        queries = in_tensor(tile.q_start + position, offsets, sizes.queries, EDGE)[None, :]
        keys = in_tensor(tile.k_start, rows.index, sizes.keys, True)[:, None]
    else:
        queries = in_tensor(tile.q_start, rows.index, sizes.queries, True)[:, None]
        keys = in_tensor(tile.k_start + position, offsets, sizes.keys, EDGE)[None, :]
    hashes = () if rules.dropout is None else hash_lines(rules.dropout, rows, head, position, offsets, TILES)
    site = Site(sizes, tile, head, queries, keys, hashes)

    scores = products
    damping = 1.0
    if rules.inside_tanh is not None:
        scores = tanh(scores * rules.inside_tanh, TILES.rough_tanh)
        damping = 1.0 - scores * scores
    if rules.before_bias is not None:
        scores *= rules.before_bias
    if rules.bias is not None:
        scores += (gather(rules, rules.bias, site) if matrix is None else matrix).to(tl.float32)
    if rules.slopes is not None:
        slope = tl.load(rules.slopes + tl.minimum(tile.sequence, sizes.sequences - 1) * rules.slope_stride + head)
        scores -= slope / rules.unit * distances(rows, position, offsets, TILES.by_keys)
    if rules.mask is not None:
        visible = gather(rules, rules.mask, site) if matrix is None or rules.bias is not None else matrix != 0
        scores = tl.where(visible, scores, -float("inf"))
    if EDGE:
        has_low: tl.constexpr = TILES.by_keys or rules.has_left is not None
        scores = hide_outside(rows.band, scores, rows.index, position, offsets, has_low)
    return scores, damping, site


@triton.jit
def in_tensor(start: tl.tensor, offsets: tl.tensor, size: tl.tensor, MAY_LEAVE: tl.constexpr) -> tl.tensor:
    """Indices that are safe to read without a mask. Those that had to be moved belong to scores that are not used."""
    if MAY_LEAVE:
        return tl.minimum(tl.maximum(start + offsets, 0), size - 1).to(tl.int64)
    else:
        return start.to(tl.int64) + offsets.to(tl.int64)


@triton.jit
def gather(rules: Rules, matrix: View, site: Site) -> tl.tensor:
    queries = 0 * site.tile.batch if rules.has_rows is None else site.queries
    return tl.load(address_in(matrix, site.tile.batch, site.head, queries, site.keys))


@triton.jit
def distances(rows: Rows, position: tl.tensor, offsets: tl.tensor, BY_KEYS: tl.constexpr) -> tl.tensor:
    """|p - j|. The large parts cancel as integers."""
    own = rows.index - position + (-rows.tile.shift if BY_KEYS else rows.tile.shift)
    # Only these two bits of a column differ between threads. The rest are constants, which need no register.
    own = own[:, None] - (offsets & 6)[None, :]
    return tl.abs(own.to(tl.float32) - (offsets & ~6).to(tl.float32)[None, :])


@triton.jit
def tanh(x: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    if ROUGH:  # one instruction, good to 2^-11: no worse than rounding the score to 16 bits
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # Near zero the closed form cancels, so the Taylor series takes over.
        y = x * x
        series = x + x * y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835 + y * (-1382 / 155925)))))
        return tl.where(y < 0.16, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))


@triton.jit
def hash_lines(
    dropout: Dropout, rows: Rows, head: tl.tensor, position: tl.tensor, offsets: tl.tensor, TILES: tl.constexpr
) -> tl.tuple:
    """A hash for each row of a block, and one for each column."""
    tile = rows.tile
    stream = scramble(tl.load(dropout.seed) + tile.batch * rows.sizes.heads + head)
    first_query, first_key = stream + tile.q_start, (stream ^ tl.load(dropout.seed + 1)) + tile.k_start
    first_row, first_column = (first_key, first_query) if TILES.by_keys else (first_query, first_key)
    row_hashes = hash_of(first_row + rows.index[:, None])
    if TILES.shares_hashes:  # each thread of a warp hashes two columns in 64, and fetches those that it needs
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, is_pure=True, pack=1)
        own = hash_of(first_column + position + 2 * lane + (offsets & ~62))
        ASM: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        return row_hashes, tl.inline_asm_elementwise(ASM, "=r,r,r", [own, offsets >> 1], tl.int32, False, 1)[None, :]
    else:
        return row_hashes, hash_of(first_column + position + offsets[None, :])


@triton.jit
def drop(rules: Rules, site: Site, x: tl.tensor) -> tl.tensor:
    """Zero what dropout drops. The gain that makes up for it is applied once, to the result."""
    return x if rules.dropout is None else zero_dropped(rules.dropout, site.hashes[0], site.hashes[1], x)
