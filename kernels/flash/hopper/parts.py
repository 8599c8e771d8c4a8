"""fp32 for the tensor cores: each number as three bf16 that add up to it exactly.

The tensors are split beforehand, so that their parts go from memory to the tensor cores untouched.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.blocks import load_rows, split_in_three, store_rows
from flashgpt.kernels.flash.launch import View, view
from flashgpt.kernels.flash.recording import scratch
from flashgpt.kernels.flash.rowwise import find_rows, over_rows


def in_parts(x: Tensor, dim: int) -> Tensor:
    """A 16-bit tensor as it is. For fp32, three heads for each of its own, padded to `dim`."""
    if x.dtype != torch.float32:
        return x
    batch, heads, length, _ = x.shape
    parts = scratch(x.new_empty(batch, 3 * heads, length, dim, dtype=torch.bfloat16))
    over_rows(split_kernel, x, view(parts), width=dim)
    return parts


@triton.jit(do_not_specialize=["heads", "length"])
def split_kernel(
    x: View, parts: View, heads: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    batch, head, rows = find_rows(heads, length, ROWS)
    blocks = split_in_three(load_rows(x, batch, head, 0, length, rows, WIDTH))
    for part in tl.static_range(3):
        store_rows(parts, batch, 3 * head + part, 0, length, rows, blocks[part])
