"""A batched matrix product on strided views."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.blocks import as_factor, narrow
from flashgpt.kernels.flash.launch import cdiv, launch_now
from flashgpt.kernels.runtime import dot_precision


def forward(q: Tensor, k: Tensor, scale: float) -> Tensor:
    batch, heads, queries, dim = q.shape
    _, key_heads, keys, _ = k.shape
    scores = q.new_empty(batch, heads, queries, keys)
    if scores.numel() == 0:
        return scores
    # Writing the scores takes most of the time, so tiles are small enough for several programs to overlap on an SM.
    rows, columns, depth = (128, 64, 32) if q.dtype == torch.float32 or dim <= 32 else (128, 128, 64)
    programs = batch * heads * cdiv(queries, rows) * cdiv(keys, columns)
    precision = dot_precision(q.dtype, q.is_cuda and not torch.version.hip)
    launch_now(
        _scores_kernel, q.device, programs, scores, q, q.stride(), k, k.stride(), heads, heads // key_heads, queries,
        keys, dim, scale, rows, columns, depth, precision, num_warps=columns // 16, num_stages=2,
    )  # fmt: skip
    return scores


@triton.jit(do_not_specialize=["heads", "group", "queries"])
def _scores_kernel(
    scores: tl.tensor,
    q: tl.tensor,
    q_strides: tl.tuple,
    k: tl.tensor,
    k_strides: tl.tuple,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    across, down = tl.cdiv(keys, COLUMNS), tl.cdiv(queries, ROWS)
    tile = tl.program_id(0)  # one axis, because a grid's other two end at 65,535
    matrix = tile // across // down
    batch, head = (matrix // heads).to(tl.int64), matrix % heads
    i = (tile // across % down * ROWS + tl.arange(0, ROWS))[:, None]
    j = (tile % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    q += batch * q_strides[0] + head.to(tl.int64) * q_strides[1] + i.to(tl.int64) * q_strides[2]
    k += batch * k_strides[0] + (head // group).to(tl.int64) * k_strides[1] + j.to(tl.int64) * k_strides[2]

    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, dim, DEPTH):
        d = start + tl.arange(0, DEPTH)
        q_block = tl.load(q + d[None, :].to(tl.int64) * q_strides[3], (i < queries) & (d[None, :] < dim), 0)
        k_block = tl.load(k + d[:, None].to(tl.int64) * k_strides[3], (j < keys) & (d[:, None] < dim), 0)
        acc = tl.dot(as_factor(q_block), as_factor(k_block), acc, input_precision=PRECISION)
    scores += (matrix.to(tl.int64) * queries + i) * keys + j
    tl.store(scores, narrow(acc * scale, scores.dtype.element_ty), (i < queries) & (j < keys))
