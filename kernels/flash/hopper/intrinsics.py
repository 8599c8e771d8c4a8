"""Hopper instructions that Gluon lacks, or names differently from one Triton release to the next."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma


@builtin
def reduce_add(descriptor: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, coordinates, source.handle
    )


@builtin
def reinterpret(buffer: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    method = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    return method(dtype, shape, layout, _semantic=_semantic)


@builtin
def count_to(stop: Any, _semantic: Any = None) -> tuple[Any, ...]:
    """A `range` that a comprehension in a kernel can go over."""
    return tuple(map(gl.constexpr, range(gl.constexpr(stop).value)))


tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_add = getattr(tma, "async_atomic_add", reduce_add)
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier

# Triton uses the hardware barriers below 5.
TURN_BARRIERS = gl.constexpr(5)  # one for each warpgroup
STREAM_BARRIERS = gl.constexpr(8)  # one for each slot of the first stream
SPARE_BARRIERS = gl.constexpr(12)  # four, for a second stream or for exchanging dS


@gluon.jit
def barrier_arrive(barrier: gl.tensor, threads: gl.tensor) -> None:
    """Count this warp in at one of the 16 hardware barriers, and go on."""
    gl.inline_asm_elementwise("bar.arrive $1, $2;", "=r,r,r", [barrier, threads], gl.int32, is_pure=False, pack=1)


@gluon.jit
def barrier_wait(barrier: gl.tensor, threads: gl.tensor) -> None:
    """Count this warp in, and wait until `threads` are."""
    gl.inline_asm_elementwise("bar.sync $1, $2;", "=r,r,r", [barrier, threads], gl.int32, is_pure=False, pack=1)


@gluon.jit
def await_landing() -> None:
    """Wait until TMA's stores are in global memory. `tma.store_wait` only waits until their source was read."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def round_pairs(x: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Round to 16 bits, with each pair of neighbours packed into the first one's place.

    Left as 16-bit values, they would be taken apart and put together again whenever they pass through a loop.
    """
    ASM: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $3, $2;"
    return gl.inline_asm_elementwise(ASM, "=r,=r,r,r", [x], gl.int32, is_pure=False, pack=2)


@gluon.jit
def unpack_pairs(pairs: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], DTYPE.value, is_pure=False, pack=2)


@gluon.jit
def rough_log2(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def any_in_warp(x: gl.tensor) -> gl.tensor:
    """A scalar that may differ from warp to warp, from a tensor with two elements in each thread.

    A reduction would stop the whole warpgroup. Instead the vote goes from the tensor to the scalar in the carry flag.
    """
    VOTE: gl.constexpr = """{
        .reg .pred p;
        or.b32 $0, $2, $3;
        setp.ne.b32 p, $0, 0;
        vote.sync.ballot.b32 $0, p, -1;
        add.cc.u32 $0, $0, -1;
    }"""
    gl.inline_asm_elementwise(VOTE, "=r,=r,r,r", [x.to(gl.int32)], gl.int32, is_pure=False, pack=2)
    return gl.inline_asm_elementwise("addc.u32 $0, 0, 0;", "=r", [], gl.int32, is_pure=False, pack=1) != 0


@gluon.jit
def compute_now(x: gl.tensor, count: gl.tensor) -> None:
    """Have `x` computed while products or copies run. Left alone, ptxas moves the wait for them above that work.

    A loop that needs `x` stops it. The loop is never entered, since `count` is not negative.
    """
    while count < 0:
        ASM: gl.constexpr = "st.volatile.shared.f32 [$1], $2;"
        gl.inline_asm_elementwise(ASM, "=r,r,f", [count, x], gl.int32, is_pure=False, pack=1)
