"""The products of `FusedGeluMLP` that have an epilogue."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from flashgpt.kernels.flash.hopper.intrinsics import compute_now, round_pairs, tma_load, tma_store, unpack_pairs
from flashgpt.kernels.flash.hopper.products import product_layout
from flashgpt.kernels.flash.hopper.warpgroup import await_stores
from flashgpt.kernels.flash.scores import LOG2_E
from flashgpt.kernels.fused.product import COLUMNS, ROWS, STRIPS, Tile, columns_of, multiply, store_strip


def gelu_of_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, approximate: str, keep_slope: bool
) -> tuple[Tensor, Tensor]:
    """`x @ weight.T + bias` or, with `keep_slope`, GELU's slope there; and GELU's result."""
    kept, hidden = (x.new_empty((*x.shape[:-1], len(weight))) for _ in range(2))
    extras = [gl.constexpr(approximate == "tanh"), gl.constexpr(keep_slope)] + ([] if bias is None else [bias])
    multiply(x, weight, [kept, hidden], *extras, transposed=True, epilogue=store_with_gelu)
    return kept, hidden


def product_times_slope(dy: Tensor, weight: Tensor, slope: Tensor) -> Tensor:
    """`dy @ weight` times `slope`."""
    dinner = torch.empty_like(slope)
    multiply(dy, weight, [dinner, slope, slope], transposed=False, prologue=fetch_kept, epilogue=store_times_slope)
    return dinner


def product_through_gelu(dy: Tensor, weight: Tensor, inner: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    """`dy @ weight` times GELU's slope at `inner`, and GELU itself there."""
    dinner, hidden = torch.empty_like(inner), torch.empty_like(inner)
    matrices, is_tanh = [dinner, hidden, inner], gl.constexpr(approximate == "tanh")
    multiply(dy, weight, matrices, is_tanh, transposed=False, prologue=fetch_kept, epilogue=store_through_gelu)
    return dinner, hidden


@gluon.jit
def store_with_gelu(tile: Tile, strips: gl.tuple, extras: gl.tuple) -> None:
    """`extras` are whether the GELU is the approximate one, whether to keep its slope, and a bias if there is one."""
    DTYPE: gl.constexpr = tile.blocks[0].dtype
    rows, columns = tile.matrices[0].shape
    for strip in gl.static_range(STRIPS):
        # The branch also keeps ptxas from starting on every strip at once, which spills registers.
        if tile.row + strip * ROWS < rows:
            x = strips[strip]
            if len(extras) > 2:
                x += gl.load(extras[2] + columns_of(tile), columns_of(tile) < columns, 0.0)[None, :]
            if extras[1]:
                hidden, slope = gelu(x, extras[0])
                kept = round_pairs(slope, DTYPE)
            else:
                kept = round_pairs(x, DTYPE)  # first, because that is how the backward pass finds it
                hidden, _slope = gelu(unpack_pairs(kept, DTYPE), extras[0])
            store_two(tile, kept, round_pairs(hidden, DTYPE), strip)


@gluon.jit
def fetch_kept(tile: Tile) -> None:
    kept = tile.matrices[2]
    await_stores()
    for strip in gl.static_range(STRIPS):
        mbarrier.expect(tile.barriers[strip], kept.block_type.nbytes)
        tma_load(kept, [tile.row + strip * ROWS, tile.column], tile.barriers[strip], tile.blocks[strip])


@gluon.jit
def read_kept(tile: Tile, STRIP: gl.constexpr) -> gl.tensor:
    mbarrier.wait(tile.barriers[STRIP], tile.count & 1)
    return tile.blocks[STRIP].load(product_layout(COLUMNS))


@gluon.jit
def store_times_slope(tile: Tile, strips: gl.tuple, extras: gl.tuple) -> None:
    for strip in gl.static_range(STRIPS):
        store_strip(tile, tile.matrices[0], strips[strip] * read_kept(tile, strip).to(gl.float32), strip, strip)


@gluon.jit
def store_through_gelu(tile: Tile, strips: gl.tuple, extras: gl.tuple) -> None:
    inner = read_kept(tile, 0)
    for strip in gl.static_range(STRIPS):
        hidden, slope = gelu(inner, extras[0])
        dinner, hidden = round_pairs(strips[strip] * slope, inner.dtype), round_pairs(hidden, inner.dtype)
        compute_now(hidden.to(gl.float32, bitcast=True), tile.count)  # while the last stores drain
        compute_now(dinner.to(gl.float32, bitcast=True), tile.count)
        if strip == 0:
            inner = read_kept(tile, 1)  # before its block is overwritten
        store_two(tile, dinner, hidden, strip)


@gluon.jit
def store_two(tile: Tile, first: gl.tensor, second: gl.tensor, STRIP: gl.constexpr) -> None:
    """A strip of each of the first two matrices, from `round_pairs`."""
    DTYPE: gl.constexpr = tile.blocks[0].dtype
    await_stores()
    tile.blocks[0].store(unpack_pairs(first, DTYPE))
    store_strip(tile, tile.matrices[1], unpack_pairs(second, DTYPE), STRIP, 1)
    tma_store(tile.matrices[0], [tile.row + STRIP * ROWS, tile.column], tile.blocks[0])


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
