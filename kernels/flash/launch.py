"""How tensors and sizes reach a kernel, and when it may begin."""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from flashgpt.kernels.flash import platform

INTERPRETED = tl.constexpr(platform.INTERPRETED)
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}  # the options of a kernel that checks its inputs


class View(NamedTuple):
    """A tensor of four axes, as a pointer, its strides and the size of the last axis.

    Triton 3.6 loses a stride of 1 in a view that is nested in another argument, unless the kernel first assigns that
    argument to itself.
    """

    pointer: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any
    column_stride: Any
    columns: Any


def view(x: Tensor) -> View:
    batch, head, row, column = x.stride()
    return View(x, batch, head, row, column, x.shape[3])


def broadcast_view(x: Tensor) -> View:
    """A view in which every index along an axis of size 1 means the same element."""
    batch, head, row, column = (stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))
    return View(x, batch, head, row, column, 0)  # its size comes from the sequence


def disguise(size: int) -> int:
    """Encode a size so that a new one compiles nothing. Kernels get it back as `(x >> 1) - 1`.

    Triton specialises every integer in a tuple on being 1 or a multiple of 16, whatever `do_not_specialize` says.
    """
    return 2 * size + 3


def cdiv(size: int, step: int) -> int:
    """`triton.cdiv` without the microseconds that its wrapper costs on the host."""
    return -(-size // step)


def padded(dim: int, least: int = 16) -> int:
    """Blocks are powers of two."""
    return max(least, 1 << (dim - 1).bit_length())


def launch_now(kernel: Any, device: torch.device, programs: int, *arguments: Any, **options: Any) -> None:
    """Run `kernel` on a grid of one axis, the only one that may be longer than 65,535."""
    # In the interpreter, infinities stand for hidden scores.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(device if device.type == "cuda" else -1):
        kernel[(programs,)](*arguments, **options)


@triton.jit
def program_from_end() -> tl.tensor:
    """Most kernels work from the first rows to the last. One that goes the other way finds their latest work in L2."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def await_earlier_kernels() -> None:
    """On Hopper, a kernel that calls this is started while they are ending. It must touch no global memory before."""
    if not INTERPRETED and cuda_capability_geq(9) and not cuda_capability_geq(10):
        ASM: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents;"
        tl.inline_asm_elementwise(ASM, "=r", [], tl.int32, is_pure=False, pack=1)
