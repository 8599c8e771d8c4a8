"""A chunk of the loss on any GPU: a product, and then a kernel that turns its logits into their gradient in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash.launch import launch_now, padded
from flashgpt.kernels.fused.loss_chunk import Chunk

LARGEST_BLOCK = 2048


def differentiate_logits(chunk: Chunk, weight: Tensor, vocab: int) -> Tensor:
    logits, columns = torch.mm(chunk.x, weight.T, out=chunk.room), len(weight)
    sizes = vocab, columns, min(padded(columns), LARGEST_BLOCK)
    launch_now(cross_entropy_kernel, logits.device, len(logits), logits, chunk.targets, chunk.losses, *sizes)
    chunk.factors.fill_(1)
    return chunk.x


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * COLUMNS
    target = tl.load(targets + row)
    counts, in_vocab = target >= 0, target < VOCAB
    chosen = tl.load(logits + target, counts & in_vocab, float("nan")).to(tl.float32)

    peak, total = -float("inf"), 0.0
    for start in range(0, COLUMNS, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(logits + column, column < COLUMNS, eviction_policy="evict_last").to(tl.float32)
        x = tl.where(column < VOCAB, x, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(x))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak))
        peak = new_peak
    tl.store(losses + row, tl.where(counts, tl.log(total) + (peak - chosen), 0.0))

    tl.debug_barrier()  # every thread has read the target's logit
    for start in range(0, COLUMNS, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(logits + column, column < COLUMNS, eviction_policy="evict_first").to(tl.float32)
        gradient = tl.exp(x - peak) * (1 / total) - (column == target.to(tl.int32)).to(tl.float32)
        tl.store(logits + column, tl.where(counts & (column < VOCAB), gradient, 0.0), column < COLUMNS)
