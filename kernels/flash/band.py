"""What a tile can see. Lengths, causality and windows together make a band along the diagonal of the score matrix.

The band looks the same from either axis, so tiles of queries and tiles of keys share all of this: `own` indices run
along the tile's rows, `other` indices along the axis that it walks.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashgpt.kernels.flash.schedule import Sizes, Tile


class Band(NamedTuple):
    """Row i < own_length sees the indices j < other_length with i + low <= j <= i + high."""

    own_length: Any
    other_length: Any
    low: Any
    high: Any


class Walk(NamedTuple):
    """The steps that cover what a tile sees. Those at the band's edges, which need a mask, come first."""

    start: Any
    steps: Any  # at least one, so that every tile writes its rows
    edges: Any
    turn: Any  # the walk begins this many steps from `start`, at the far edge, and wraps around


@triton.jit
def band_of(sizes: Sizes, tile: Tile, horizons: tl.tensor, BY_KEYS: tl.constexpr) -> Band:
    left, right = sizes.left, sizes.right
    if horizons is not None:  # they hold only where every query has a key at its own position
        holds = (tile.shift >= 0) & (tile.shift + tile.q_length <= tile.k_length) & (tile.sequence < sizes.sequences)
        head = tile.head * sizes.group if BY_KEYS else tile.head
        horizon = tl.load(horizons + tile.sequence * sizes.heads + head, holds, 2**30)
        left, right = tl.minimum(left, horizon), tl.minimum(right, horizon)
    if BY_KEYS:
        return Band(tile.k_length, tile.q_length, -tile.shift - right, left - tile.shift)
    else:
        return Band(tile.q_length, tile.k_length, tile.shift - left, tile.shift + right)


@triton.jit
def reach_of(band: Band, first: tl.tensor, last: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From where row `first` begins to see, to where row `last` stops."""
    return tl.maximum(first + band.low, 0), tl.minimum(last + band.high + 1, band.other_length)


@triton.jit
def walk_of(band: Band, first: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr) -> Walk:
    last = tl.minimum(first + ROWS, band.own_length) - 1
    start, stop = reach_of(band, first, last)
    steps = tl.where(last >= first, tl.maximum((stop - start + (STEP - 1)) // STEP, 1), 1)
    # What every row sees, less one index: so every row also sees something at the far edge, where the walk begins.
    inner_start, inner_stop = reach_of(band, last, first - 1)
    turn = tl.minimum(tl.maximum(inner_stop - start, 0) // STEP, steps)
    near_edges = tl.minimum((tl.maximum(inner_start - start, 0) + (STEP - 1)) // STEP, turn)
    return Walk(start, steps, steps - turn + near_edges, turn)


@triton.jit
def position_at(walk: Walk, step: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    offset = walk.turn + step
    return walk.start + tl.where(offset < walk.steps, offset, offset - walk.steps) * STEP


@triton.jit
def hide_outside(
    band: Band, scores: tl.tensor, own: tl.tensor, position: tl.tensor, offsets: tl.tensor, HAS_LOW: tl.constexpr
) -> tl.tensor:
    """Set to -inf the scores of rows `own` with indices `position + offsets` that lie outside the band."""
    last = tl.where(own < band.own_length, tl.minimum(own + band.high, band.other_length - 1), -1)
    # Comparing the offsets, which are constants, saves an addition for each score.
    visible = offsets[None, :] <= (last - position)[:, None]
    if HAS_LOW:
        visible &= offsets[None, :] >= (own + band.low - position)[:, None]
    return tl.where(visible, scores, -float("inf"))
