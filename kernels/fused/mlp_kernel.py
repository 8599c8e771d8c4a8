"""The two products of `FusedGeluMLP` that have an epilogue."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from flashgpt.kernels.flash.hopper.intrinsics import tma_load, tma_store
from flashgpt.kernels.flash.hopper.products import product_layout
from flashgpt.kernels.flash.hopper.warpgroup import await_stores
from flashgpt.kernels.flash.scores import LOG2_E
from flashgpt.kernels.fused.product import COLUMNS, ROWS, STRIPS, Tile, columns_of, multiply, store_strip


def gelu_of_product(x: Tensor, weight: Tensor, bias: Tensor | None, approximate: str) -> tuple[Tensor, Tensor]:
    """GELU and its slope, at `x @ weight.T + bias`."""
    out, slope = (x.new_empty((*x.shape[:-1], len(weight))) for _ in range(2))
    extras = [gl.constexpr(approximate == "tanh")] + ([] if bias is None else [bias])
    multiply(x, weight, out, *extras, transposed=True, epilogue=store_gelu, twin=slope)
    return out, slope


def slope_times_product(slope: Tensor, dy: Tensor, weight: Tensor) -> Tensor:
    """`slope * (dy @ weight)`."""
    out = slope.new_empty(slope.shape)
    multiply(dy, weight, out, twin=slope, transposed=False, prologue=fetch_slopes, epilogue=store_times_slopes)
    return out


@gluon.jit
def store_gelu(tile: Tile, strips: gl.tuple, extras: gl.tuple) -> None:
    """`extras` are whether the GELU is the approximate one, and a bias if there is one."""
    for strip in gl.static_range(STRIPS):
        # The branch also keeps ptxas from starting on every strip at once, which spills registers.
        if tile.row + strip * ROWS < tile.out.shape[0]:
            x = strips[strip]
            if len(extras) > 1:
                x += gl.load(extras[1] + columns_of(tile), columns_of(tile) < tile.out.shape[1], 0.0)[None, :]
            value, slope = tanh_gelu(x) if extras[0] else exact_gelu(x)
            value, slope = value.to(tile.out.dtype), slope.to(tile.out.dtype)
            await_stores()
            tile.blocks[0].store(value)
            store_strip(tile, tile.twin, slope, strip, 1)
            tma_store(tile.out, [tile.row + strip * ROWS, tile.column], tile.blocks[0])


@gluon.jit
def fetch_slopes(tile: Tile) -> None:
    await_stores()
    for strip in gl.static_range(STRIPS):
        mbarrier.expect(tile.barriers[strip], tile.twin.block_type.nbytes)
        tma_load(tile.twin, [tile.row + strip * ROWS, tile.column], tile.barriers[strip], tile.blocks[strip])


@gluon.jit
def store_times_slopes(tile: Tile, strips: gl.tuple, extras: gl.tuple) -> None:
    for strip in gl.static_range(STRIPS):
        mbarrier.wait(tile.barriers[strip], tile.count & 1)
        slopes = tile.blocks[strip].load(product_layout(COLUMNS)).to(gl.float32)
        store_strip(tile, tile.out, strips[strip] * slopes, strip, strip)


@gluon.jit
def tanh_gelu(x: gl.tensor) -> gl.tuple:
    """GELU and its slope. (1 + tanh(u)) / 2 is the logistic function of 2u."""
    LINEAR: gl.constexpr = 1.5957691216057308  # 2 * sqrt(2 / pi)
    CUBIC: gl.constexpr = 0.044715 * LINEAR
    gate = reciprocal(1 + gl.exp2(x * (x * x * (-CUBIC * LOG2_E) - LINEAR * LOG2_E)))
    value = x * gate
    return value, gate + (value - value * gate) * (x * x * (3 * CUBIC) + LINEAR)


@gluon.jit
def exact_gelu(x: gl.tensor) -> gl.tuple:
    """GELU and its slope. The normal distribution's tail is Abramowitz and Stegun's 26.2.17, good to 7.5e-8."""
    density = gl.exp2(x * x * (-0.5 * LOG2_E) - 1.3257480647361592)  # log2(sqrt(2 * pi))
    t = reciprocal(1 + 0.2316419 * gl.abs(x))
    series = 0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
    tail = density * t * series
    gate = gl.where(x < 0, tail, 1 - tail)
    return x * gate, gate + x * density


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1)
