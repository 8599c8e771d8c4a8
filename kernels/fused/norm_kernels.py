"""The kernels of `FusedAddAndNorm`. A program holds one row at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.dropout import Dropout, dropout_of, hash_of, scramble, zero_dropped
from flashgpt.kernels.flash.launch import cdiv, launch_now, padded, program_from_end
from flashgpt.kernels.flash.platform import platform_of

WARPS_PER_PROCESSOR = 16  # in the backward pass, where each program also sums the weights' gradients over its rows
SUM_ROWS, SUM_COLUMNS = 1024, 8


def forward(
    stream: Tensor,
    update: Tensor,
    weight: Tensor | None,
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
    rows = stream.numel() // width
    moments = stream.new_empty((rows, 2), dtype=torch.float32)
    tensors = stream.contiguous(), update.contiguous(), weight, bias, total, normed, moments
    dropout = dropout_of(rate, seed)
    launch_now(forward_kernel, stream.device, rows, *tensors, dropout, eps, width, center, **block_for(width))
    return moments


def backward(
    dtotal: Tensor,
    dnormed: Tensor,
    saved: Tensor,
    weight: Tensor | None,
    moments: Tensor,
    seed: Tensor | None,
    update_dtype: torch.dtype,
    has_bias: bool,
    center: bool,
    rate: float,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of the stream, update, weight and bias. `saved` is `total` or, with no weight, `normed`."""
    rows, width, device = len(moments), saved.shape[-1], saved.device
    block, dstream = block_for(width), dtotal.new_empty(saved.shape)
    dupdate = None if seed is None and update_dtype == dstream.dtype else torch.empty_like(dstream, dtype=update_dtype)
    programs, shares = rows, None
    if weight is not None:
        programs = min(rows, WARPS_PER_PROCESSOR // block["num_warps"] * platform_of(device).processors)
        shares = moments.new_empty((programs, 1 + has_bias, width))
    tensors = dtotal.contiguous(), dnormed.contiguous(), saved, weight, moments, dstream, dupdate, shares
    settings = dropout_of(rate, seed), rows, width, center, has_bias
    launch_now(backward_kernel, device, programs, *tensors, *settings, **block)
    dweight = dbias = None
    if shares is not None:
        sums = add_up(shares)
        dweight, dbias = sums[0], sums[1] if has_bias else None
    return dstream, dstream if dupdate is None else dupdate, dweight, dbias


def add_up(shares: Tensor) -> Tensor:
    """Over the first axis. PyTorch gives a sum this narrow too few programs, and takes several times as long."""
    sums = shares.new_empty(shares.shape[1:])
    sizes = len(shares), sums.numel(), SUM_ROWS, SUM_COLUMNS
    launch_now(sum_kernel, sums.device, cdiv(sums.numel(), SUM_COLUMNS), shares, sums, *sizes, num_warps=8)
    return sums


def block_for(width: int) -> dict[str, int]:
    return {"BLOCK": padded(width), "num_warps": min(WARPS_PER_PROCESSOR, cdiv(padded(width), 1024))}


@triton.jit
def drop(x: tl.tensor, dropout: Dropout, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    if dropout is not None:
        first_row, first_column = scramble(tl.load(dropout.seed)), scramble(tl.load(dropout.seed + 1))
        x = zero_dropped(dropout, hash_of(first_row + row), hash_of(first_column + column), x * dropout.gain)
    return x


@triton.jit
def forward_kernel(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    moments: tl.tensor,
    dropout: Dropout,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = program_from_end(), tl.arange(0, BLOCK)
    index, inside = row.to(tl.int64) * WIDTH + column, column < WIDTH
    x = drop(tl.load(update + index, inside, 0.0).to(tl.float32), dropout, row, column)
    x = (x + tl.load(stream + index, inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
    tl.store(total + index, x, inside)

    x = x.to(tl.float32)  # as rounded, which is how the backward pass finds it
    if CENTER:
        mean = tl.sum(x) / WIDTH
        tl.store(moments + 2 * row, mean)
        x = tl.where(inside, x - mean, 0.0)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(moments + 2 * row + 1, scale)
    y = x * scale
    if weight is not None:
        y *= tl.load(weight + column, inside).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, inside).to(tl.float32)
    tl.store(normed + index, y, inside)


@triton.jit(do_not_specialize=["rows"])
def backward_kernel(
    dtotal: tl.tensor,
    dnormed: tl.tensor,
    saved: tl.tensor,
    weight: tl.tensor,
    moments: tl.tensor,
    dstream: tl.tensor,
    dupdate: tl.tensor,
    shares: tl.tensor,
    dropout: Dropout,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    if weight is not None:
        gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
        dweight, dbias = tl.zeros_like(gain), tl.zeros_like(gain)
    for count in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = rows - 1 - count  # see `program_from_end`
        index = tl.cast(row, tl.int64) * WIDTH + column
        x = tl.load(saved + index, inside, 0.0).to(tl.float32)
        dy = tl.load(dnormed + index, inside, 0.0).to(tl.float32)
        dx = tl.load(dtotal + index, inside, 0.0).to(tl.float32)
        scale = tl.load(moments + 2 * row + 1)
        if weight is not None:
            if CENTER:
                x -= tl.load(moments + 2 * row)
            x *= scale
            dweight += dy * x
            dbias += dy
            dy *= gain

        dx += scale * (dy - x * (tl.sum(dy * x) / WIDTH))
        if CENTER:
            dx -= scale * (tl.sum(dy) / WIDTH)
        tl.store(dstream + index, dx, inside)
        if dupdate is not None:
            tl.store(dupdate + index, drop(dx, dropout, row, column), inside)

    if weight is not None:
        shares += tl.program_id(0) * (1 + HAS_BIAS) * WIDTH + column
        tl.store(shares, dweight, inside)
        if HAS_BIAS:
            tl.store(shares + WIDTH, dbias, inside)


@triton.jit(do_not_specialize=["rows"])
def sum_kernel(
    shares: tl.tensor, sums: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, rows, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(shares + row * WIDTH + column[None, :], (row < rows) & (column[None, :] < WIDTH), 0.0)
    tl.store(sums + column, tl.sum(total, 0), column < WIDTH)
