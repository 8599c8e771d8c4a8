"""The kernel of `FusedSwiGLU`. A program takes a block of the result's entries."""

import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.launch import cdiv, launch_now, program_from_end

BLOCK = tl.constexpr(1024)


def apply_gate(x: Tensor, dy: Tensor | None) -> Tensor:
    """The result or, given its gradient, that of `x`."""
    half, count = x.shape[-1] // 2, x.numel() // 2
    out = x.new_empty((*x.shape[:-1], half) if dy is None else x.shape)
    launch_now(gate_kernel, x.device, cdiv(count, BLOCK.value), x.contiguous(), dy, out, count, half)
    return out


@triton.jit
def gate_kernel(x: tl.tensor, dy: tl.tensor, out: tl.tensor, count: tl.tensor, HALF: tl.constexpr) -> None:
    index = program_from_end().to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    of_gate, inside = index // HALF * (2 * HALF) + index % HALF, index < count
    gate, value = tl.load(x + of_gate, inside).to(tl.float32), tl.load(x + of_gate + HALF, inside).to(tl.float32)
    share = tl.sigmoid(gate)
    if dy is None:
        tl.store(out + index, gate * share * value, inside)
    else:
        incoming = tl.load(dy + index, inside).to(tl.float32) * share
        tl.store(out + of_gate, incoming * value * (1 + gate * (1 - share)), inside)
        tl.store(out + of_gate + HALF, incoming * gate, inside)
