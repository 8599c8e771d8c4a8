"""The two products of `FusedGeluMLP` that have an epilogue."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from flashgpt.kernels.flash.hopper.intrinsics import round_pairs, tma_load, tma_store, unpack_pairs
from flashgpt.kernels.flash.hopper.products import product_layout
from flashgpt.kernels.flash.hopper.warpgroup import await_stores
from flashgpt.kernels.flash.scores import LOG2_E
from flashgpt.kernels.fused.product import COLUMNS, ROWS, STRIPS, Tile, columns_of, multiply, store_strip


def gelu_of_product(x: Tensor, weight: Tensor, bias: Tensor | None, approximate: str) -> tuple[Tensor, Tensor]:
    """`x @ weight.T + bias`, and its GELU."""
    inner, hidden = (x.new_empty((*x.shape[:-1], len(weight))) for _ in range(2))
    extras = [gl.constexpr(approximate == "tanh")] + ([] if bias is None else [bias])
    multiply(x, weight, [inner, hidden], *extras, transposed=True, epilogue=store_with_gelu)
    return inner, hidden


def product_through_gelu(dy: Tensor, weight: Tensor, inner: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    """`dy @ weight` times GELU's slope at `inner`, and GELU itself there."""
    dinner, hidden = torch.empty_like(inner), torch.empty_like(inner)
    matrices, is_tanh = [dinner, hidden, inner], gl.constexpr(approximate == "tanh")
    multiply(dy, weight, matrices, is_tanh, transposed=False, prologue=fetch_inner, epilogue=store_through_gelu)
    return dinner, hidden


@gluon.jit
def store_with_gelu(tile: Tile, strips: gl.tuple, extras: gl.tuple) -> None:
    """`extras` are whether the GELU is the approximate one, and a bias if there is one."""
    inner, hidden = tile.matrices[:2]
    for strip in gl.static_range(STRIPS):
        # The branch also keeps ptxas from starting on every strip at once, which spills registers.
        if tile.row + strip * ROWS < inner.shape[0]:
            x = strips[strip]
            if len(extras) > 1:
                x += gl.load(extras[1] + columns_of(tile), columns_of(tile) < inner.shape[1], 0.0)[None, :]
            x = x.to(inner.dtype)  # as the backward pass finds it
            value = gelu(x, extras[0])[0].to(hidden.dtype)
            await_stores()
            tile.blocks[0].store(x)
            store_strip(tile, hidden, value, strip, 1)
            tma_store(inner, [tile.row + strip * ROWS, tile.column], tile.blocks[0])


@gluon.jit
def fetch_inner(tile: Tile) -> None:
    inner = tile.matrices[2]
    await_stores()
    for strip in gl.static_range(STRIPS):
        mbarrier.expect(tile.barriers[strip], inner.block_type.nbytes)
        tma_load(inner, [tile.row + strip * ROWS, tile.column], tile.barriers[strip], tile.blocks[strip])


@gluon.jit
def store_through_gelu(tile: Tile, strips: gl.tuple, extras: gl.tuple) -> None:
    dinner, hidden = tile.matrices[:2]
    values: gl.tuple = ()
    for strip in gl.static_range(STRIPS):
        mbarrier.wait(tile.barriers[strip], tile.count & 1)
        value, slope = gelu(tile.blocks[strip].load(product_layout(COLUMNS)), extras[0])
        values += (round_pairs(value, hidden.dtype),)
        store_strip(tile, dinner, strips[strip] * slope, strip, strip)
    for strip in gl.static_range(STRIPS):
        await_stores(1)  # the latest is from the other block
        store_strip(tile, hidden, unpack_pairs(values[strip], hidden.dtype), strip, strip)


@gluon.jit
def gelu(x: gl.tensor, APPROXIMATE: gl.constexpr) -> gl.tuple:
    """GELU and its slope, in fp32."""
    return tanh_gelu(x.to(gl.float32)) if APPROXIMATE else exact_gelu(x.to(gl.float32))


@gluon.jit
def tanh_gelu(x: gl.tensor) -> gl.tuple:
    """(1 + tanh(u)) / 2 is the logistic function of 2u."""
    LINEAR: gl.constexpr = 1.5957691216057308  # 2 * sqrt(2 / pi)
    CUBIC: gl.constexpr = 0.044715 * LINEAR
    gate = reciprocal(1 + gl.exp2(x * (x * x * (-CUBIC * LOG2_E) - LINEAR * LOG2_E)))
    value = x * gate
    return value, gate + (value - value * gate) * (x * x * (3 * CUBIC) + LINEAR)


@gluon.jit
def exact_gelu(x: gl.tensor) -> gl.tuple:
    """The normal distribution's tail is Abramowitz and Stegun's 26.2.17, good to 7.5e-8."""
    density = gl.exp2(x * x * (-0.5 * LOG2_E) - 1.3257480647361592)  # log2(sqrt(2 * pi))
    t = reciprocal(1 + 0.2316419 * gl.abs(x))
    series = 0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
    tail = density * t * series
    gate = gl.where(x < 0, tail, 1 - tail)
    return x * gate, gate + x * density


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1)
