"""Which tile each program works on.

A tile is a run of queries, or of keys, of one head of one sequence. Its program owns those rows of the result and
walks along the other axis. Tiles are handed out longest first, a few heads at a time so that their data stays in L2.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flashgpt.kernels.flash.launch import Pointer, cdiv, disguise
from flashgpt.kernels.flash.plan import SPAN_FIELDS, plan
from flashgpt.kernels.problem import Problem

NARROW_WINDOW = 256
NO_QUEUE = Pointer(0, torch.int32)  # a null pointer needs no binary of its own, as None would


class Sizes(NamedTuple):
    sequences: Any
    heads: Any
    group: Any  # query heads that share a key head
    splits: Any  # tiles of keys count each key head this many times, with a smaller `group` for each
    queries: Any  # in the tensor, which holds all sequences when they are packed
    keys: Any
    aligned_end: Any  # the key at which the queries end: `keys` when aligned bottom right, else `queries`
    left: Any
    right: Any
    section: Any  # heads that are in flight together


class Schedule(NamedTuple):
    sizes: Sizes  # disguised: read them through `sizes_of`
    spans: Any  # from `plan`, if sequences differ in their extent
    tiles: Any  # from `plan`, if they are packed
    queue: Any  # tiles taken so far, for programs that fetch their own; then the length of `tiles`
    shares_bias: int | None = None  # set if all batch rows read one bias, and so should be in flight together


class Tile(NamedTuple):
    sequence: Any  # one past the last for packed tokens that belong to none
    batch: Any
    head: Any  # a query head in a tile of queries, a key head in a tile of keys
    first: Any  # its first row, counted from the start of the sequence
    q_start: Any
    q_length: Any
    k_start: Any
    k_length: Any
    shift: Any  # query i stands at key i + shift


def schedule_tiles(
    problem: Problem, rows: int, *, by_keys: bool = False, splits: int = 1, fill_tail: bool = True, queued: bool = False
) -> tuple[Schedule, int]:
    """Cut the queries or the keys into tiles of `rows`. Also returns an upper bound on their number.

    With `fill_tail`, packed tokens after the last sequence get tiles too, in which nothing is visible.
    """
    q, bias = problem.q, problem.bias
    options = (problem.sequences, problem.left, problem.right, problem.bottom_right)
    sizes, heads, blocks, uneven = lay_out(q.shape, problem.v.shape, q.itemsize, rows, by_keys, splits, *options)
    if problem.packed:
        blocks += problem.sequences
    if problem.packed or problem.kv_starts is not None or problem.kv_lengths is not None:
        return Schedule(sizes, *plan(problem, rows, blocks, by_keys, fill_tail)), heads * blocks
    queue = None if not queued else q.new_zeros(1, dtype=torch.int32) if uneven else NO_QUEUE
    shares_bias = 1 if bias is not None and len(bias) == 1 else None
    return Schedule(sizes, None, None, queue, shares_bias), heads * blocks


@functools.lru_cache(maxsize=1024)
def lay_out(
    q_shape: torch.Size,
    v_shape: torch.Size,
    itemsize: int,
    rows: int,
    by_keys: bool,
    splits: int,
    sequences: int,
    left: int | None,
    right: int | None,
    bottom_right: bool,
) -> tuple[Sizes, int, int, bool]:
    """The sizes, the heads of all batch rows, the tiles of one head, and whether the tiles need a queue."""
    batch, heads, queries, dim = q_shape
    _, key_heads, keys, value_dim = v_shape
    key_heads *= splits
    group = heads // key_heads
    row_bytes = (dim + value_dim) * itemsize
    if by_keys:
        all_heads, own_length, walked_bytes = batch * key_heads, keys, 2 * group * queries * row_bytes
    else:
        all_heads, own_length, walked_bytes = batch * heads, queries, keys * row_bytes // group
    window = [queries + keys if bound is None else min(bound, queries + keys) for bound in (left, right)]
    varies = min(window) < max(queries, keys) and sum(window) > NARROW_WINDOW
    # Small sections are kinder to L2, but long tiles need a large one to end together.
    budget = 16 << 20 if varies and own_length > 2048 else 6 << 20
    section = min(max(budget // max(walked_bytes, 1), 1), all_heads)
    # Tiles that are nearly alike, or sorted in one section, can be dealt out with no queue to clear first.
    uneven = varies and section < all_heads
    sizes = (sequences, heads, group, splits, queries, keys, keys if bottom_right else queries, *window, section)
    return Sizes(*map(disguise, sizes)), all_heads, cdiv(own_length, rows), uneven


@triton.jit
def sizes_of(schedule: Schedule) -> Sizes:
    return Sizes(*[(size >> 1) - 1 for size in schedule.sizes])


@triton.jit
def count_tiles(
    schedule: Schedule, sizes: Sizes, ROWS: tl.constexpr, BY_KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Heads in a batch row, heads in all, and tiles to a head."""
    heads = sizes.heads // sizes.group if BY_KEYS else sizes.heads
    if schedule.tiles is None:
        all_heads = sizes.sequences * heads
        blocks = ((sizes.keys if BY_KEYS else sizes.queries) + (ROWS - 1)) // ROWS
    else:
        all_heads = heads
        blocks = tl.load(schedule.queue + 1)
    return heads, all_heads, blocks


@triton.jit
def find_tile(schedule: Schedule, sizes: Sizes, index: tl.tensor, ROWS: tl.constexpr, BY_KEYS: tl.constexpr) -> Tile:
    """The `index`-th tile to be worked on."""
    heads, all_heads, blocks = count_tiles(schedule, sizes, ROWS, BY_KEYS)
    # Counted from the end, so that the last section is a full one and hides its longest tiles.
    from_end = all_heads * blocks - 1 - index
    first_head = from_end // (sizes.section * blocks) * sizes.section
    in_section = from_end - first_head * blocks
    section = tl.minimum(sizes.section, all_heads - first_head)
    rank = blocks - 1 - in_section // section
    head = first_head + in_section % section
    if schedule.tiles is None:
        if schedule.shares_bias is None:
            sequence, head = head // heads, head % heads
        else:
            sequence, head = head % sizes.sequences, head // sizes.sequences
        block = rank if BY_KEYS else blocks - 1 - rank  # under a causal mask, early keys and late queries see most
    else:
        sequence = tl.load(schedule.tiles + 2 * rank)
        block = tl.load(schedule.tiles + 2 * rank + 1)
    return tile_at(schedule, sizes, sequence, head, block * ROWS)


@triton.jit
def tile_at(schedule: Schedule, sizes: Sizes, sequence: tl.tensor, head: tl.tensor, first: tl.tensor) -> Tile:
    zero = sequence * 0
    if schedule.spans is None:
        span = (zero, sizes.queries, zero, sizes.keys, sizes.aligned_end - sizes.queries)
    else:
        row = schedule.spans + sequence * SPAN_FIELDS
        span = (tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4))
    batch = sequence if schedule.tiles is None else zero
    return Tile(sequence, batch, head, first, *span)


@triton.jit
def row_index(sizes: Sizes, tile: Tile, head: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """Where queries stand in a contiguous (batch, heads, queries) tensor, such as the log-sum-exp."""
    return (tile.batch * sizes.heads + head).to(tl.int64) * sizes.queries + tile.q_start + queries
