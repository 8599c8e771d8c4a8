"""Strided tensors as the copy engine (TMA) sees them, with the hardware keeping each copy inside its sequence.

TMA reads zeros beyond the end of an axis and drops writes there. To make that the end of a *sequence*, a map has the
axes (wrap, head, end, row, column), and row r of a sequence with n rows from token s is found as follows:

    row  = FAR - n + r    on an axis of size FAR, which it leaves exactly at r = n
    end  = s + n          so that the two add up to token s + r + FAR; this axis also steps over batch rows
    wrap = FAR            with a stride that takes the FAR tokens off again, modulo 2^64

Moving the base back would save an axis, but loads fault if the base is not valid memory.
"""

import math
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from flashgpt.kernels.flash.binary import Pointer
from flashgpt.kernels.flash.schedule import Tile

TensorMap: TypeAlias = tma.tensor_descriptor  # inside a kernel

FAR = gl.constexpr(2**30)
ALIGNMENT = 16  # bytes


class Place(NamedTuple):
    """The corner of a block, in terms that hold for every tensor of queries, or of keys."""

    batch: Any
    head: Any
    end: Any
    row: Any
    column: Any


def is_addressable(x: Tensor) -> bool:
    return x.itemsize <= 2 and x.data_ptr() % ALIGNMENT == 0 and axes_of(x) is not None


def axes_of(x: Tensor) -> tuple[list[int], list[int]] | None:
    """The sizes and strides of the map, if there is one."""
    batch, _, length, dim = x.shape
    batch_stride, head_stride, row_stride, column_stride = (
        stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)
    )
    if column_stride != 1 or (batch_stride | head_stride | row_stride | dim) * x.itemsize % ALIGNMENT:
        return None
    unit = math.gcd(batch_stride, row_stride) or ALIGNMENT
    batch_step, row_step, far = batch_stride // unit, row_stride // unit, FAR.value
    if batch * batch_step + length * row_step >= far or row_stride >= 2**64 // far:
        return None
    # The first two sizes bound nothing, so they carry the steps along `end` to the kernel.
    sizes = [far + 1 + row_step, far + batch_step, far, far, dim]
    return sizes, [2**64 // far - row_stride, head_stride, unit, row_stride, 1]


def tensor_map(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    axes = axes_of(x)
    assert axes is not None
    layout = block_layout(columns, 8 * x.itemsize, 5)
    return TensorDescriptor(Pointer(x.data_ptr(), x.dtype), *axes, [1, 1, 1, rows, columns], layout)


@gluon.constexpr_function
def block_layout(columns: int, bits: int, rank: int = 2) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits, rank)


@gluon.jit
def allocate_blocks(source: TensorMap, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Shared memory for COUNT blocks of a tensor map."""
    SHAPE: gl.constexpr = source.block_type.shape
    LAYOUT: gl.constexpr = block_layout(SHAPE[4], source.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(source.dtype, [COUNT, SHAPE[3], SHAPE[4]], LAYOUT)


@gluon.jit
def place_of(tile: Tile, head: gl.tensor, row: gl.tensor, column: gl.tensor, OF_KEYS: gl.constexpr) -> Place:
    start, length = (tile.k_start, tile.k_length) if OF_KEYS else (tile.q_start, tile.q_length)
    return Place(tile.batch, head, start + length, FAR - length + row, column)


@gluon.jit
def coordinates(source: TensorMap, place: Place) -> gl.tuple:
    row_step, batch_step = source.shape[0] - (FAR + 1), source.shape[1] - FAR
    return FAR, place.head, place.batch * batch_step + place.end * row_step, place.row, place.column
