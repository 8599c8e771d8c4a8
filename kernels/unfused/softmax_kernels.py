"""The softmax kernels. A row that fits in registers is read once; a longer one is read twice, block by block."""

import math

import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.blocks import narrow
from flashgpt.kernels.flash.launch import cdiv, launch_now, padded
from flashgpt.kernels.runtime import is_interpreted

_LONGEST_IN_REGISTERS = 16384
_LONG_ROW_BLOCK = 8192
_PROGRAM_ELEMENTS = 2048  # short rows share a program, so that each thread has 16 elements in flight
_INTERPRETED_PROGRAM_ELEMENTS = 32768  # the interpreter's cost is per program


def forward(x: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    y = x.new_empty(x.shape)
    if y.numel() == 0:
        return y
    x_rows = x.reshape(-1, x.shape[-1])
    rows, length = x_rows.shape
    mask_shape, mask_strides = ((1,), (0,)) if mask is None else (tuple(x.shape), mask.expand(x.shape).stride())
    # Only the sign is applied before the maximum is subtracted, so that no finite input can overflow.
    sign, log2_scale = float((scale > 0) - (scale < 0)), (abs(scale) or 1) * math.log2(math.e)
    programs, tiling = choose_tiling(rows, length)
    arguments = (y, x_rows, *x_rows.stride(), mask, mask_shape, mask_strides, rows, length, sign, log2_scale)
    launch_now(_forward_kernel, x.device, programs, *arguments, **tiling)
    return y


def backward(dy: Tensor, y: Tensor, scale: float) -> Tensor:
    dx = y.new_empty(y.shape)
    if dx.numel() == 0:
        return dx
    dy, y = dy.reshape(-1, y.shape[-1]), y.reshape(-1, y.shape[-1])
    programs, tiling = choose_tiling(*y.shape)
    arguments = (dx, dy, *dy.stride(), y, *y.stride(), *y.shape, scale)
    launch_now(_backward_kernel, y.device, programs, *arguments, **tiling)
    return dx


def choose_tiling(rows: int, length: int) -> tuple[int, dict[str, int]]:
    fits = length <= _LONGEST_IN_REGISTERS
    block = padded(length) if fits else _LONG_ROW_BLOCK
    rows_each = max(1, (_INTERPRETED_PROGRAM_ELEMENTS if is_interpreted() else _PROGRAM_ELEMENTS) // block)
    warps = min(max(block // 512, 4), 16)
    return cdiv(rows, rows_each), {"ROWS": rows_each, "BLOCK": block, "FITS": fits, "num_warps": warps}


@triton.jit(do_not_specialize=["rows"])
def _forward_kernel(
    y: tl.tensor,
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    mask: tl.tensor,
    mask_shape: tl.tuple,
    mask_strides: tl.tuple,
    rows: tl.tensor,
    length: tl.tensor,
    sign: tl.tensor,
    log2_scale: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    i, j = _first_block(ROWS, BLOCK)
    x += i * row_stride
    y += i * length
    if mask is not None:
        mask += _row_offsets(i, mask_shape, mask_strides)
    mask_stride = mask_strides[len(mask_strides) - 1]

    if FITS:
        inside = (i < rows) & (j < length)
        logits = _load_logits(x, column_stride, mask, mask_stride, j, inside, sign)
        weights = _weigh(logits, tl.max(logits, 1, keep_dims=True), log2_scale)
        _store(y + j, weights * _reciprocal(tl.sum(weights, 1, keep_dims=True)), inside)
    else:
        peak = tl.full((ROWS, 1), float("-inf"), tl.float32)
        total = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, length, BLOCK):
            inside = (i < rows) & (start + j < length)
            logits = _load_logits(x, column_stride, mask, mask_stride, start + j, inside, sign)
            new_peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
            total *= _weigh(peak, new_peak, log2_scale)
            total += tl.sum(_weigh(logits, new_peak, log2_scale), 1, keep_dims=True)
            peak = new_peak
        for start in range(0, length, BLOCK):
            inside = (i < rows) & (start + j < length)
            logits = _load_logits(x, column_stride, mask, mask_stride, start + j, inside, sign)
            _store(y + start + j, _weigh(logits, peak, log2_scale) * _reciprocal(total), inside)


@triton.jit(do_not_specialize=["rows"])
def _backward_kernel(
    dx: tl.tensor,
    dy: tl.tensor,
    dy_row_stride: tl.tensor,
    dy_column_stride: tl.tensor,
    y: tl.tensor,
    y_row_stride: tl.tensor,
    y_column_stride: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    i, j = _first_block(ROWS, BLOCK)
    dx += i * length
    dy += i * dy_row_stride
    y += i * y_row_stride

    if not FITS:
        mean = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, length, BLOCK):
            inside = (i < rows) & (start + j < length)
            products = _load(y, y_column_stride, start + j, inside) * _load(dy, dy_column_stride, start + j, inside)
            mean += tl.sum(products, 1, keep_dims=True)
    for start in range(0, BLOCK if FITS else length, BLOCK):
        inside = (i < rows) & (start + j < length)
        weights = _load(y, y_column_stride, start + j, inside)
        dweights = _load(dy, dy_column_stride, start + j, inside)
        if FITS:
            mean = tl.sum(weights * dweights, 1, keep_dims=True)
        _store(dx + start + j, scale * weights * (dweights - mean), inside)


@triton.jit
def _first_block(ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows[:, None], tl.arange(0, BLOCK)[None, :]


@triton.jit
def _row_offsets(i: tl.tensor, shape: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Where the rows numbered `i` start in a strided tensor."""
    offsets = tl.zeros_like(i)
    for axis in tl.static_range(len(shape) - 2, -1, -1):
        offsets += i % shape[axis] * strides[axis]
        i //= shape[axis]
    return offsets


@triton.jit
def _load(rows: tl.tensor, stride: tl.tensor, j: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(rows + j.to(tl.int64) * stride, inside, 0).to(tl.float32)


@triton.jit
def _store(pointers: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), inside)


@triton.jit
def _load_logits(
    x: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    mask_stride: tl.tensor,
    j: tl.tensor,
    inside: tl.tensor,
    sign: tl.tensor,
) -> tl.tensor:
    visible = inside
    if mask is not None:
        visible = _load(mask, mask_stride, j, inside) != 0
    return tl.where(visible, sign * _load(x, stride, j, inside), float("-inf"))


@triton.jit
def _weigh(logits: tl.tensor, peak: tl.tensor, log2_scale: tl.tensor) -> tl.tensor:
    return tl.exp2((logits - tl.where(peak == float("-inf"), 0.0, peak)) * log2_scale)


@triton.jit
def _reciprocal(total: tl.tensor) -> tl.tensor:
    return 1.0 / tl.where(total == 0, 1.0, total)
