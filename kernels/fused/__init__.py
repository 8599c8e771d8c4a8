"""The rest of a transformer, in as few passes over memory as it allows.

Each operation has a plain version, which defines it, and a fused one, which `can_fuse` chooses on a GPU. The kernels
are imported when they are first needed, because Triton may be missing.
"""

from torch import Tensor

from flashgpt.kernels.runtime import TRITON_INSTALLED, is_interpreted, is_plain_eager

LARGE_ACTIVATION = 2**23  # entries


def can_fuse(x: Tensor) -> bool:
    """A compiler or a tracer gets the plain version, and so does float64, which serves as the reference."""
    return x.is_cuda and TRITON_INSTALLED and is_plain_eager(x) and x.itemsize <= 4 and not is_interpreted()


def saves_memory(x: Tensor) -> bool:
    """Whether the residual stream is so large that keeping less of a block is worth a few percent of its time."""
    return x.numel() >= LARGE_ACTIVATION


def suits_hopper(weight: Tensor) -> bool:
    """Whether `product` can take this matrix. Hopper's copy engine needs rows that start on 16-byte boundaries."""
    from flashgpt.kernels.flash.platform import platform_of

    return platform_of(weight.device).is_hopper and all(size % 8 == 0 for size in weight.shape)
