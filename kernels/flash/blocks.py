"""Loading, multiplying and storing blocks of strided tensors."""

import triton
import triton.language as tl

from flashgpt.kernels.flash.launch import INTERPRETED, View


@triton.jit
def within(index: tl.tensor, length: tl.tensor) -> tl.tensor:
    return (index >= 0) & (index < length)


@triton.jit
def address_in(x: View, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The indices broadcast against each other."""
    plane = x.pointer + batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride
    return plane + rows.to(tl.int64) * x.row_stride + columns.to(tl.int64) * x.column_stride


@triton.jit
def address_rows(
    x: View, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to whole rows, padded to WIDTH, and which columns exist. `head` may differ from row to row."""
    columns = tl.arange(0, WIDTH)[None, :]
    heads = head[:, None] if len(head.shape) == 1 else head
    return address_in(x, batch, heads, rows[:, None], columns), columns < x.columns


@triton.jit
def load_rows(
    x: View,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Rows of the sequence that has `length` rows from `start`; zeros for what lies outside it."""
    pointers, exists = address_rows(x, batch, head, start + rows, WIDTH)
    return tl.load(pointers, within(rows, length)[:, None] & exists, 0.0)


@triton.jit
def store_rows(
    x: View, batch: tl.tensor, head: tl.tensor, start: tl.tensor, length: tl.tensor, rows: tl.tensor, values: tl.tensor
) -> None:
    pointers, exists = address_rows(x, batch, head, start + rows, values.shape[1])
    tl.store(pointers, narrow(values, x.pointer.dtype.element_ty), (rows < length)[:, None] & exists)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest DTYPE."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter would truncate
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def split_in_three(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three numbers that add up to fp32 `x` exactly, each of which is exact in bf16."""
    high = truncate(x)
    middle = truncate(x - high)
    return high, middle, truncate(x - high - middle)


@triton.jit
def truncate(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def as_factor(x: tl.tensor) -> tl.tensor:
    """The interpreter would multiply bf16 as if the bits were integers."""
    return x.to(tl.float32) if INTERPRETED else x


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """accumulator + a @ b, with `a` rounded to the type of `b`."""
    if a.dtype != b.dtype:
        a = narrow(a, b.dtype)
    return tl.dot(as_factor(a), as_factor(b), accumulator, input_precision=TILES.precision)
