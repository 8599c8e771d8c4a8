"""A chunk of the loss on Hopper in bf16, with no pass over its logits at all.

bf16 has the range of fp32, so the softmax needs no maximum: any reference near enough will do, and the target's logit
is one. The product's epilogue stores exp(logit - reference). Once their sum is known, one entry of the row is mended,
and the row is then its gradient times that sum. A row that overflows is made again, slowly, from its true maximum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flashgpt.kernels.flash.hopper.warpgroup import await_stores
from flashgpt.kernels.flash.launch import cdiv, launch_now, padded
from flashgpt.kernels.flash.scores import LOG2_E
from flashgpt.kernels.fused.loss_chunk import Chunk
from flashgpt.kernels.fused.product import COLUMNS, STRIPS, Tile, columns_of, multiply, rows_of, store_strip

MARGIN = tl.constexpr(32.0)  # of the reference over the target's logit
LARGEST_SUM = tl.constexpr(2.0**90)  # with the margin, a loss of 94; the products that follow must not overflow


def differentiate_logits(chunk: Chunk, weight: Tensor, vocab: int) -> Tensor:
    x, columns = chunk.x, len(weight)
    rows, width = x.shape
    chosen, scaled_x = x.new_empty(rows, dtype=torch.float32), torch.empty_like(x)
    sums = chosen.new_empty(rows, tiles := cdiv(columns, COLUMNS.value))
    sizes = vocab, width, padded(width)
    launch_now(target_logit_kernel, x.device, rows, x, weight, chunk.targets, chosen, *sizes, num_warps=1)
    multiply(x, weight, [chunk.room], chosen, sums, vocab, transposed=True, epilogue=store_odds)
    arguments = *chunk, weight, chosen, sums, scaled_x, *sizes, columns, tiles, padded(tiles)
    launch_now(finish_kernel, x.device, rows, *arguments, num_warps=1)
    return scaled_x


@triton.jit
def load_row(matrix: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    feature = tl.arange(0, BLOCK)
    return tl.load(matrix + tl.cast(row, tl.int64) * WIDTH + feature, feature < WIDTH, 0.0).to(tl.float32)


@triton.jit
def target_logit_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    targets: tl.tensor,
    chosen: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    target = tl.load(targets + row)
    embedding = load_row(weight, tl.where((target >= 0) & (target < VOCAB), target, 0), WIDTH, BLOCK)
    tl.store(chosen + row, tl.where(target < VOCAB, tl.sum(load_row(x, row, WIDTH, BLOCK) * embedding), float("nan")))


@gluon.jit
def store_odds(tile: Tile, strips: gl.tuple, extras: gl.tuple) -> None:
    room = tile.matrices[0]
    chosen, sums, vocab = extras
    for strip in gl.static_range(STRIPS):
        row = rows_of(tile, strip)
        exists = row < room.shape[0]
        reference = (gl.load(chosen + row, exists, 0.0) + MARGIN) * LOG2_E
        odds = gl.exp2(strips[strip] * LOG2_E - reference[:, None])
        if tile.column + COLUMNS > vocab:
            odds = gl.where(columns_of(tile)[None, :] < vocab, odds, 0.0)
        gl.store(sums + row * gl.cdiv(room.shape[1], COLUMNS) + tile.column // COLUMNS, gl.sum(odds, 1), exists)
        if strip == 0:
            await_stores()
        store_strip(tile, room, odds, strip, strip)


@triton.jit
def finish_kernel(
    x: tl.tensor,
    targets: tl.tensor,
    odds: tl.tensor,
    losses: tl.tensor,
    factors: tl.tensor,
    weight: tl.tensor,
    chosen: tl.tensor,
    sums: tl.tensor,
    scaled_x: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_VOCAB: tl.constexpr,
    TILES: tl.constexpr,
    TILES_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    odds += row.to(tl.int64) * PADDED_VOCAB
    features, target = load_row(x, row, WIDTH, BLOCK), tl.load(targets + row)
    total = tl.sum(load_row(sums, row, TILES, TILES_BLOCK))
    margin = MARGIN * 1.0
    if total > LARGEST_SUM:
        peak, total = remake_row(odds, features, weight, VOCAB, WIDTH, BLOCK)
        margin = peak - tl.load(chosen + row)

    counts = target >= 0
    factor = tl.where(counts, 1 / total, 0.0)
    tl.store(odds + target, tl.exp(-margin) - total, counts & (target < VOCAB))
    tl.store(losses + row, tl.where(counts, tl.log(total) + margin, 0.0))
    tl.store(factors + row, factor)
    feature = tl.arange(0, BLOCK)
    tl.store(scaled_x + row.to(tl.int64) * WIDTH + feature, features * factor, feature < WIDTH)


@triton.jit
def remake_row(
    odds: tl.tensor, x: tl.tensor, weight: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Returns the largest logit, and the sum of the odds against it."""
    peak, total = -float("inf"), 0.0
    for token in range(VOCAB):
        peak = tl.maximum(peak, tl.sum(x * load_row(weight, token, WIDTH, BLOCK)))
    for token in range(VOCAB):
        share = tl.exp(tl.sum(x * load_row(weight, token, WIDTH, BLOCK)) - peak)
        tl.store(odds + token, share)
        total += share
    return peak, total
