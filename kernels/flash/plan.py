"""Turns offsets and lengths into checked spans and a list of tiles, on the device, so that the host need not wait."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.launch import WITH_ASSERTIONS, await_earlier_kernels
from flashgpt.kernels.flash.recording import launch, scratch
from flashgpt.kernels.problem import Problem

SPAN_FIELDS = tl.constexpr(5)  # the last fields of a `Tile`
CHUNK = tl.constexpr(128)  # sequences that are sorted together
LEVELS = tl.constexpr(16)  # tiles of each that are listed in one step


def plan(
    problem: Problem, rows: int, capacity: int, by_keys: bool, fill_tail: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The `spans`, `tiles` and `queue` of a `Schedule`."""
    q = problem.q
    spans = scratch(q.new_empty((problem.sequences + 1, SPAN_FIELDS.value), dtype=torch.int32))
    tiles = scratch(q.new_empty((capacity, 2), dtype=torch.int32)) if problem.packed else None
    queue = scratch(q.new_empty(2, dtype=torch.int32))
    launch(
        plan_kernel,
        1,
        (problem.q_starts, problem.q_ends),
        (problem.k_starts, problem.k_ends),
        (problem.kv_starts, problem.kv_lengths),
        spans,
        tiles,
        queue,
        problem.sequences,
        q.shape[2],
        problem.k.shape[2],
        rows,
        capacity,
        int(problem.bottom_right),
        int(by_keys),
        int(fill_tail and problem.packed),
        num_warps=8,
        **WITH_ASSERTIONS,
    )
    return spans, tiles, queue


@triton.jit
def read_range(
    bounds: tl.tuple, sequence: tl.tensor, sequences: tl.tensor, limit: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each sequence's start and end, forced into [0, limit], and whether they were there already."""
    exists = sequence < sequences
    start = tl.zeros_like(sequence).to(tl.int64)
    end = start + limit
    if bounds[0] is not None:
        start = tl.load(bounds[0] + sequence, exists, 0).to(tl.int64)
    if bounds[1] is not None:
        end = tl.load(bounds[1] + sequence, exists, 0).to(tl.int64)
    safe_end = tl.minimum(tl.maximum(end, 0), limit)
    safe_start = tl.minimum(tl.maximum(start, 0), safe_end)
    return safe_start.to(tl.int32), safe_end.to(tl.int32), (start == safe_start) & (end == safe_end)


@triton.jit
def read_tail(bounds: tl.tuple, sequences: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Where the last packed sequence ends."""
    return tl.minimum(tl.maximum(tl.load(bounds[1] + sequences - 1), 0), limit).to(tl.int32)


@triton.jit(
    do_not_specialize=["sequences", "queries", "keys", "rows", "capacity", "bottom_right", "by_keys", "fill_tail"]
)
def plan_kernel(
    q_bounds: tl.tuple,
    k_bounds: tl.tuple,
    kv_bounds: tl.tuple,
    spans: tl.tensor,
    tiles: tl.tensor,
    queue: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    bottom_right: tl.tensor,
    by_keys: tl.tensor,
    fill_tail: tl.tensor,
) -> None:
    # A plan by keys follows a kernel of its own pass, which has waited for the offsets, and so can run beside it.
    if by_keys == 0:
        await_earlier_kernels()
    count = 0
    for chunk in range(0, sequences + fill_tail, CHUNK):
        sequence = chunk + tl.arange(0, CHUNK)
        q_start, q_end, q_valid = read_range(q_bounds, sequence, sequences, queries)
        k_start, k_end, k_valid = read_range(k_bounds, sequence, sequences, keys)
        kv_start, kv_end, kv_valid = read_range(kv_bounds, sequence, sequences, k_end - k_start)
        from_zero = (sequence > 0) | (fill_tail == 0) | ((q_start == 0) & (k_start == 0))
        tl.device_assert(q_valid & k_valid & from_zero, "sequence offsets must rise from 0 and stay in the tensor")
        tl.device_assert(kv_valid, "expected 0 <= kv_starts <= kv_lengths <= the number of keys")
        q_length = q_end - q_start
        k_start, k_length = k_start + kv_start, kv_end - kv_start
        shift = tl.where(bottom_right != 0, kv_end - q_length, 0) - kv_start

        if tiles is not None:
            q_tail = (sequence == sequences) & (fill_tail != 0) & (by_keys == 0)
            k_tail = (sequence == sequences) & (fill_tail != 0) & (by_keys != 0)
            q_start = tl.where(q_tail, read_tail(q_bounds, sequences, queries), q_start)
            k_start = tl.where(k_tail, read_tail(k_bounds, sequences, keys), k_start)
            q_length = tl.where(q_tail, queries - q_start, q_length)
            k_length = tl.where(k_tail, keys - k_start, k_length)
            blocks = tl.cdiv(tl.where(by_keys != 0, k_length, q_length), rows)
            count = list_tiles(tiles, count, capacity, sequence, blocks, by_keys)

        span = (q_start, q_length, k_start, k_length, shift)
        for field in tl.static_range(SPAN_FIELDS):
            tl.store(spans + sequence * SPAN_FIELDS + field, span[field], sequence <= sequences)

    tl.device_assert(count <= capacity, "sequences must not overlap")
    tl.store(queue, 0)
    tl.store(queue + 1, tl.minimum(count, capacity))
    await_earlier_kernels()


@triton.jit
def list_tiles(
    tiles: tl.tensor, count: tl.tensor, capacity: tl.tensor, sequence: tl.tensor, blocks: tl.tensor, by_keys: tl.tensor
) -> tl.tensor:
    """Append (sequence, block) pairs in the order of their work under a causal mask, most first."""
    for top in range(tl.max(blocks) - 1, -1, -LEVELS):
        level = top - tl.arange(0, LEVELS)[:, None]
        reaches = ((blocks[None, :] > level) & (level >= 0)).to(tl.int32)
        on_level = tl.sum(reaches, 1)
        slot = count + (tl.cumsum(on_level) - on_level)[:, None] + tl.cumsum(reaches, 1) - 1
        fits = (reaches != 0) & (slot < capacity)
        tl.store(tiles + 2 * slot, sequence[None, :], fits)
        tl.store(tiles + 2 * slot + 1, tl.where(by_keys != 0, blocks[None, :] - 1 - level, level), fits)
        count += tl.sum(on_level)
    return count
