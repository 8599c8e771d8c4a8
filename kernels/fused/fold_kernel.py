"""The kernel of `FusedFold`. A program takes a few whole columns, and so owns their sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.launch import cdiv, launch_now

ROWS, COLUMNS = tl.constexpr(1024), tl.constexpr(8)


def unfold(
    dfolded: Tensor, dbias: Tensor | None, weight: Tensor, gain: Tensor, shift: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of the weight, the gain and the shift."""
    gradients = (
        weight.new_empty(weight.shape),
        torch.empty_like(gain),
        None if shift is None else torch.empty_like(gain),
    )
    tensors = (None if x is None else x.contiguous() for x in (dfolded, dbias, weight, gain, shift))
    programs = cdiv(len(gain), COLUMNS.value)
    launch_now(unfold_kernel, weight.device, programs, *tensors, *gradients, *weight.shape, num_warps=16)
    return gradients


@triton.jit
def unfold_kernel(
    dfolded: tl.tensor,
    dbias: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    dweight: tl.tensor,
    dgain: tl.tensor,
    dshift: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    gain_terms, shift_terms = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, HEIGHT, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        index, inside = row.to(tl.int64) * WIDTH + column, (row < HEIGHT) & (column < WIDTH)
        entries, incoming = tl.load(weight + index, inside, 0.0), tl.load(dfolded + index, inside, 0.0)
        gain_terms += incoming * entries
        outgoing = incoming * tl.load(gain + column, column < WIDTH)
        if shift is not None:
            of_bias = tl.load(dbias + row, row < HEIGHT, 0.0)
            shift_terms += of_bias * entries
            outgoing += of_bias * tl.load(shift + column, column < WIDTH)
        tl.store(dweight + index, outgoing, inside)
    tl.store(dgain + column, tl.sum(gain_terms, 0, keep_dims=True), column < WIDTH)
    if shift is not None:
        tl.store(dshift + column, tl.sum(shift_terms, 0, keep_dims=True), column < WIDTH)
