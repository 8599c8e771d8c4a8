"""Strided tensors as the copy engine (TMA) sees them, with the hardware keeping each copy inside its sequence.

TMA reads zeros beyond the end of an axis and drops writes there. To make that the end of a *sequence*, the token axis
is given twice, and the base is moved back by its whole length L. Row r of a sequence with n rows from s is then
(s + n, L - n + r): the two coordinates add up to the right address, and the second leaves its axis exactly at r = n.
"""

import functools

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from flashgpt.kernels.flash.launch import Pointer
from flashgpt.kernels.flash.schedule import Sizes, Tile

TensorMap = tma.tensor_descriptor  # inside a kernel

ALIGNMENT = 8  # 16 bytes, in elements


def is_addressable(x: Tensor) -> bool:
    batch, head, row, column = x.stride()
    return x.itemsize == 2 and column == 1 and not (batch | head | row | x.shape[3] | x.data_ptr() // 2) % ALIGNMENT


def tensor_map(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return describe(x.data_ptr(), x.dtype, x.shape, x.stride(), rows, columns)


@functools.lru_cache(maxsize=4096)  # PyTorch's allocator hands out the same addresses step after step
def describe(
    address: int, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], rows: int, columns: int
) -> TensorDescriptor:
    batch, heads, length, dim = shape
    batch_stride, head_stride, row_stride, _ = strides
    return TensorDescriptor(
        Pointer(address - length * row_stride * dtype.itemsize, dtype),
        [batch, heads, length + 1, length, dim],
        [batch_stride, head_stride, row_stride, row_stride, 1],
        [1, 1, 1, rows, columns],
        map_layout(columns, 8 * dtype.itemsize),
    )


@gluon.constexpr_function
def block_layout(columns: int, bits: int, rank: int = 2) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits, rank)


@functools.cache
def map_layout(columns: int, bits: int) -> gl.NVMMASharedLayout:
    return block_layout(columns, bits, 5)


@gluon.jit
def allocate_blocks(source: TensorMap, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Shared memory for COUNT blocks of a tensor map."""
    SHAPE: gl.constexpr = source.block_type.shape
    LAYOUT: gl.constexpr = block_layout(SHAPE[4], source.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(source.dtype, [COUNT, SHAPE[3], SHAPE[4]], LAYOUT)


@gluon.jit
def coordinates(
    sizes: Sizes, tile: Tile, head: gl.tensor, row: gl.tensor, column: gl.tensor, OF_KEYS: gl.constexpr
) -> gl.tuple:
    if OF_KEYS:
        return tile.batch, head, tile.k_start + tile.k_length, sizes.keys - tile.k_length + row, column
    else:
        return tile.batch, head, tile.q_start + tile.q_length, sizes.queries - tile.q_length + row, column
