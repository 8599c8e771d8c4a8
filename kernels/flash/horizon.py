"""How far a query can see under ALiBi before its weights are too small for fp32. Tiles beyond that are skipped.

No product is larger in size than B = |scale| max|q| max|k|. So a key at distance d weighs at most exp(2 B - slope d)
times as much as the key at the query's own position, whatever the inputs are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.blocks import load_rows
from flashgpt.kernels.flash.launch import View, await_earlier_kernels, broadcast_view
from flashgpt.kernels.flash.recording import counters, launch, scratch
from flashgpt.kernels.flash.rowwise import find_rows, over_rows
from flashgpt.kernels.problem import Problem

SHORTEST_BAND = 2048  # below, the pass over `q` and `k` costs about as much as it saves
UNDERFLOW = tl.constexpr(88.0)  # exp(-88) is less than the smallest normal fp32
UNLIMITED = tl.constexpr(2.0**30)


def find_horizons(problem: Problem) -> Tensor | None:
    """A distance for each sequence and query head, the same within a key head's group; None where it cannot pay."""
    q, k, slopes = problem.q, problem.k, problem.alibi_slopes
    if slopes is None or problem.bias is not None or problem.mask is not None:
        return None
    window = problem.max_keys if problem.left is None else problem.left
    if min(problem.max_queries, problem.max_keys, window) < SHORTEST_BAND:
        return None
    heads, key_heads = q.shape[1], k.shape[1]
    q_squares, k_squares = counters(heads, q.device), counters(key_heads, q.device)
    over_rows(longest_row_kernel, q, q_squares)
    over_rows(longest_row_kernel, k, k_squares)
    horizons = scratch(q.new_empty(problem.sequences, heads, dtype=torch.int32))
    arguments = (horizons, q_squares, k_squares, broadcast_view(slopes[:, :, None, None]), abs(problem.scale))
    launch(horizon_kernel, problem.sequences * key_heads, *arguments, key_heads, heads // key_heads, num_warps=1)
    return horizons


@triton.jit(do_not_specialize=["heads", "length"])
def longest_row_kernel(
    x: View, squares: tl.tensor, heads: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Each head's largest squared norm. Compared as integers, NaN is larger than any number."""
    batch, head, rows = find_rows(heads, length, ROWS)
    block = load_rows(x, batch, head, 0, length, rows, WIDTH).to(tl.float32)
    square = tl.sum(block * block, 1) + 1e-30  # so that it still bounds a row whose squares underflow
    tl.atomic_max(squares + head, tl.max(square.to(tl.int32, bitcast=True) & 0x7FFFFFFF), sem="relaxed")


@triton.jit
def load_norm(square: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.load(square).to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["key_heads", "group"])
def horizon_kernel(
    horizons: tl.tensor,
    q_squares: tl.tensor,
    k_squares: tl.tensor,
    slopes: View,
    scale: tl.tensor,
    key_heads: tl.tensor,
    group: tl.tensor,
) -> None:
    await_earlier_kernels()
    sequence, key_head = tl.program_id(0) // key_heads, tl.program_id(0) % key_heads
    horizon = tl.full([], 0.0, tl.float32)
    for head in range(key_head * group, (key_head + 1) * group):
        bound = scale * load_norm(q_squares + head) * load_norm(k_squares + key_head)
        slope = tl.load(slopes.pointer + sequence * slopes.batch_stride + head * slopes.head_stride)
        distance = (2.01 * bound + UNDERFLOW) / slope  # with room for rounding
        horizon = tl.maximum(horizon, tl.where((slope > 0) & (distance < UNLIMITED), distance, UNLIMITED))
    for member in range(group):
        tl.store(horizons + tl.program_id(0) * group + member, horizon.to(tl.int32) + 1)
