"""The kernel of `ChunkedCrossEntropy`. A program reads its row twice, the second time from the cache."""

import triton
import triton.language as tl
from torch import Tensor

from flashgpt.kernels.flash import current
from flashgpt.kernels.flash.launch import launch, padded

LARGEST_BLOCK = 8192
PER_WARP = 512


def cross_entropy(logits: Tensor, targets: Tensor, losses: Tensor, vocab: int, differentiate: bool) -> None:
    """Fills `losses` and, to `differentiate`, replaces `logits` with their gradient. Padding follows `vocab`."""
    rows, columns = logits.shape
    block = min(padded(columns), LARGEST_BLOCK)
    with current(logits.device):
        arguments = logits, targets, losses, int(differentiate), vocab, columns, block
        launch(cross_entropy_kernel, rows, *arguments, num_warps=max(1, block // PER_WARP))


@triton.jit(do_not_specialize=["differentiate"])
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    differentiate: tl.tensor,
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

    if differentiate:
        tl.debug_barrier()  # every thread has read the target's logit
        for start in range(0, COLUMNS, BLOCK):
            column = start + tl.arange(0, BLOCK)
            x = tl.load(logits + column, column < COLUMNS, eviction_policy="evict_first").to(tl.float32)
            gradient = tl.exp(x - peak) * (1 / total) - (column == target.to(tl.int32)).to(tl.float32)
            tl.store(logits + column, tl.where(counts & (column < VOCAB), gradient, 0.0), column < COLUMNS)
