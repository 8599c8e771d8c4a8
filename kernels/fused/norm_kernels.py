"""The kernels of `FusedAddAndNorm`. A program holds a few whole rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash import current
from flashgpt.kernels.flash.launch import cdiv, launch, padded
from flashgpt.kernels.flash.platform import platform_of
from flashgpt.kernels.flash.scores import scramble

FORWARD = {"elements": 4096, "per_warp": 1024}
BACKWARD = {"elements": 2048, "per_warp": 512}
PROGRAMS_PER_PROCESSOR = 4  # in the backward pass, where each also sums the weights' gradients over its rows


def forward(
    stream: Tensor,
    update: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    total: Tensor,
    normed: Tensor,
    eps: float,
    center: bool,
    seed: Tensor | None,
    rate: float,
) -> Tensor:
    """Fills `total` and `normed`. Returns each row's mean and the reciprocal of its deviation."""
    width = stream.shape[-1]
    rows, tile = stream.numel() // width, tile_for(width, **FORWARD)
    moments = stream.new_empty((rows, 2), dtype=torch.float32)
    tensors = stream.contiguous(), update.contiguous(), weight, bias, total, normed, moments
    with current(stream.device):
        launch(forward_kernel, cdiv(rows, tile["ROWS"]), *tensors, seed, rate, eps, rows, width, center, **tile)
    return moments


def backward(
    dtotal: Tensor,
    dnormed: Tensor,
    total: Tensor,
    weight: Tensor,
    moments: Tensor,
    seed: Tensor | None,
    update_dtype: torch.dtype,
    has_bias: bool,
    center: bool,
    rate: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of the stream, the update, the weight and the bias."""
    rows, width = len(moments), len(weight)
    tile = tile_for(width, **BACKWARD)
    programs = min(cdiv(rows, tile["ROWS"]), PROGRAMS_PER_PROCESSOR * platform_of(total.device).processors)
    dstream = torch.empty_like(total)
    dupdate = None if seed is None and update_dtype == total.dtype else torch.empty_like(total, dtype=update_dtype)
    shares = moments.new_empty((programs, 1 + has_bias, width))
    tensors = dtotal.contiguous(), dnormed.contiguous(), total, weight, moments, dstream, dupdate, shares
    with current(total.device):
        launch(backward_kernel, programs, *tensors, seed, rate, rows, width, center, has_bias, **tile)
    sums = shares.sum(0)
    return dstream, dstream if dupdate is None else dupdate, sums[0], sums[1] if has_bias else None


def tile_for(width: int, elements: int, per_warp: int) -> dict[str, int]:
    columns = padded(width)
    rows = max(1, elements // columns)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": min(16, rows * columns // per_warp)}


@triton.jit
def drop(x: tl.tensor, seed: tl.tensor, rate: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """As in attention, the mask is a hash of the row times a hash of the column."""
    if seed is not None:
        row_hash = scramble(scramble(tl.load(seed)) + row) | 1
        column_hash = scramble(scramble(tl.load(seed + 1)) + column) | 1
        threshold = tl.cast((rate - 0.5) * 2.0**32, tl.int32)
        x = tl.where(row_hash * column_hash >= threshold, x * (1 / (1 - rate)), 0.0)
    return x


@triton.jit(do_not_specialize=["rows"])
def forward_kernel(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    moments: tl.tensor,
    seed: tl.tensor,
    rate: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    index, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
    x = drop(tl.load(update + index, inside, 0.0).to(tl.float32), seed, rate, row, column)
    x = (x + tl.load(stream + index, inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
    tl.store(total + index, x, inside)

    x = x.to(tl.float32)  # as rounded, which is how the backward pass finds it
    if CENTER:
        mean = tl.sum(x, 1, keep_dims=True) / WIDTH
        tl.store(moments + 2 * row, mean, row < rows)
        x = tl.where(inside, x - mean, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    tl.store(moments + 2 * row + 1, scale, row < rows)
    y = x * scale * tl.load(weight + column, column < WIDTH).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, column < WIDTH).to(tl.float32)
    tl.store(normed + index, y, inside)


@triton.jit(do_not_specialize=["rows"])
def backward_kernel(
    dtotal: tl.tensor,
    dnormed: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    moments: tl.tensor,
    dstream: tl.tensor,
    dupdate: tl.tensor,
    shares: tl.tensor,
    seed: tl.tensor,
    rate: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    dweight, dbias = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        index, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
        x = tl.load(total + index, inside, 0.0).to(tl.float32)
        dy = tl.load(dnormed + index, inside, 0.0).to(tl.float32)
        dx = tl.load(dtotal + index, inside, 0.0).to(tl.float32)
        scale = tl.load(moments + 2 * row + 1, row < rows, 0.0)
        if CENTER:
            x -= tl.load(moments + 2 * row, row < rows, 0.0)
        x *= scale
        dweight += dy * x
        dbias += dy

        dy *= gain
        dx += scale * (dy - x * (tl.sum(dy * x, 1, keep_dims=True) / WIDTH))
        if CENTER:
            dx -= scale * (tl.sum(dy, 1, keep_dims=True) / WIDTH)
        tl.store(dstream + index, dx, inside)
        if dupdate is not None:
            tl.store(dupdate + index, drop(dx, seed, rate, row, column), inside)

    shares += tl.program_id(0) * (1 + HAS_BIAS) * WIDTH + column
    tl.store(shares, tl.sum(dweight, 0, keep_dims=True), column < WIDTH)
    if HAS_BIAS:
        tl.store(shares + WIDTH, tl.sum(dbias, 0, keep_dims=True), column < WIDTH)
