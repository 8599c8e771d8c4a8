"""A warpgroup's matrix products, which run on while it does other work.

An operand is a tuple of blocks that add up to it: one in a 16-bit type, or the three `parts` of fp32.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from flashgpt.kernels.flash.blocks import split_in_three
from flashgpt.kernels.flash.hopper.intrinsics import round_pairs, unpack_pairs


class Sum(NamedTuple):
    """An addition of `weights @ b` to `total` that is under way."""

    total: Any
    product: Any
    weights: Any


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def operand_layout(product_columns: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, product_layout(product_columns), 2)


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([64, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def multiply(a: gl.tuple, b: gl.tuple, total: gl.tensor, ADDS: gl.constexpr) -> gl.tensor:
    """Start the products of the parts, smallest first. Those that are left out are below the rounding of fp32."""
    for order in gl.static_range(len(a) - 1, -1, -1):
        for part in gl.static_range(order + 1):
            adds = ADDS or order < len(a) - 1 or part > 0
            total = warpgroup_mma(a[part], b[order - part], total, use_acc=adds, is_async=True)
    return total


@gluon.jit
def start_product(a: gl.tuple, b: gl.tuple, TILES: gl.constexpr) -> gl.tensor:
    """Start a @ b.T. A wait counts it as `TILES.pieces` products."""
    products = zeros(TILES.step)
    if TILES.tail > 0:
        HALF: gl.constexpr = b[0].shape[1] // 2
        products = multiply(cut(a, HALF, TILES.tail), transposed(cut(b, HALF, TILES.tail)), products, False)
        a, b = cut(a, 0, HALF), cut(b, 0, HALF)
    return multiply(a, transposed(b), products, TILES.tail > 0)


@gluon.jit
def cut(operand: gl.tuple, FIRST: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tuple:
    return [block.slice(FIRST, COLUMNS, dim=1) for block in operand]


@gluon.jit
def transposed(operand: gl.tuple) -> gl.tuple:
    return [block.permute((1, 0)) for block in operand]


@gluon.jit
def round_like(x: gl.tensor, b: gl.tuple) -> gl.tuple:
    """`x` in the type and the parts of `b`."""
    return [round_pairs(part, b[0].dtype) for part in (split_in_three(x) if len(b) > 1 else (x,))]


@gluon.jit
def as_operand(rounded: gl.tuple, b: gl.tuple) -> gl.tuple:
    """The result of `round_like`, ready to be multiplied with `b`. No data moves between threads."""
    return [gl.convert_layout(unpack_pairs(pairs, b[0].dtype), operand_layout(b[0].shape[1])) for pairs in rounded]


@gluon.jit
def start_sum(total: gl.tensor, weights: gl.tuple, b: gl.tuple) -> Sum:
    """The tensor cores round towards zero. That would show in fp32 over a long walk, so there they start afresh."""
    return Sum(total, multiply(weights, b, total if len(b) == 1 else zeros(total.shape[1]), len(b) == 1), weights)


@gluon.jit
def finish_sum(started: Sum, LATER: gl.constexpr) -> gl.tensor:
    """Wait for it, and let the LATER products that were started after it run on."""
    product = warpgroup_mma_wait(LATER, deps=(started.product,) + started.weights)[0]  # noqa: RUF005
    return product if len(started.weights) == 1 else started.total + product
