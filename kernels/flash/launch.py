"""How kernels are started and how tensors and sizes reach them."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flashgpt.kernels.flash.platform import INTERPRETED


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


@dataclass(frozen=True)
class Pointer:
    """Stands in for a tensor where there is only an address."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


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


_compiled: dict[Hashable, Any] = {}


def launch(kernel: Any, programs: int, *arguments: Any, variant: Hashable = None, **options: Any) -> None:
    """Run `kernel` on a grid of one axis, the only one that may be longer than 65,535.

    Triton takes longer to work out which binary the arguments need than a short kernel takes to run. A caller that
    knows can skip that with `variant`, which must differ whenever the binary or the device does.
    """
    if INTERPRETED:
        with np.errstate(all="ignore"):  # infinities stand for hidden scores
            kernel[(programs,)](*arguments, **options)
    elif (binary := _compiled.get(variant)) is not None:
        binary[(programs, 1, 1)](*arguments)
    else:
        binary = kernel[(programs,)](*arguments, enable_fp_fusion=True, **options)
        if variant is not None:
            _compiled[variant] = binary
