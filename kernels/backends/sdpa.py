"""PyTorch's own `scaled_dot_product_attention`, as a yardstick. Options that it lacks become its additive mask."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashgpt.kernels.backends.batches import Batch, join, split
from flashgpt.kernels.backends.tile import Tile
from flashgpt.kernels.problem import Problem, UnsupportedError
from flashgpt.kernels.runtime import is_plain_eager


def check_supported(problem: Problem, return_lse: bool) -> None:
    unseeded = problem.deterministic and problem.q.is_cuda and not torch.are_deterministic_algorithms_enabled()
    for option, asked in (
        ("softcap", problem.softcap is not None),
        ("sinks", problem.sinks is not None),
        ("dropout", problem.dropout > 0),  # its mask would differ from that of the other backends
        ("return_lse", return_lse),
        ("deterministic=True without torch.use_deterministic_algorithms(True)", unseeded),
    ):
        if asked:
            raise UnsupportedError(f"backend 'sdpa' does not support {option}; 'naive', 'tiled' and 'triton' do")


def attend(problem: Problem) -> Tensor:
    batches = split(problem)
    return join([batch.queries for batch in batches], [_attend_batch(batch) for batch in batches], problem.q)


def _attend_batch(batch: Batch) -> Tensor:
    problem = batch.problem
    q, k, v = (_aligned(x) for x in batch.operands(problem.q.dtype))
    if q.numel() == 0 or k.numel() == 0:  # zeros, joined to everything that expects a gradient
        nothing = sum(x[..., :0].sum() for x in (q, k, v, problem.bias) if x is not None)
        return q.new_zeros(*q.shape[:3], v.shape[3]) + nothing
    scale = problem.scale
    grouped = True if q.shape[1] != k.shape[1] else False  # noqa: SIM210 - the compiler keeps `bool(...)` symbolic
    if scale <= 0:  # PyTorch's kernels scale the -inf of hidden pairs too
        q, scale = (-q, -scale) if scale < 0 else (q * 0, 1.0)
    if _needs_no_mask(batch):
        causal = problem.right is not None
        return _run(q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped)

    pairs = Tile.whole(batch)
    mask = q.new_zeros(1, 1, q.shape[2], k.shape[2], dtype=torch.promote_types(q.dtype, torch.float32))
    if (bias := pairs.bias()) is not None:
        mask = mask + bias
    if (visible := pairs.visible()) is not None:
        mask = torch.where(visible, mask, -math.inf)
    # The mask must have the type of q. A softmax ignores a shift, so put the entries that matter near 0, where
    # rounding is finest. Rows that see nothing get no mask at all, because PyTorch's kernels disagree about them.
    peak = mask.detach().amax(dim=-1, keepdim=True)
    sees_nothing = peak == -math.inf
    mask = (mask - peak).masked_fill(sees_nothing, 0).to(q.dtype)
    if grouped:  # the fused kernel that takes a mask does not take grouped heads
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    return _run(q, k, v, attn_mask=mask, scale=scale).masked_fill(sees_nothing, 0)


def _run(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    out = F.scaled_dot_product_attention(q, k, v, **options)
    if out.requires_grad and is_plain_eager(out):
        out.register_hook(_aligned)
    return out


def _needs_no_mask(batch: Batch) -> bool:
    problem = batch.problem
    if any(x is not None for x in (problem.mask, problem.bias, problem.alibi_slopes, problem.left, batch.keys.exists)):
        return False
    return problem.right is None or (problem.right == 0 and batch.shift_bounds == (0, 0))


def _aligned(x: Tensor) -> Tensor:
    """PyTorch's GPU kernels assume dense, distinct rows that start on 16-byte boundaries."""
    if not x.is_cuda or not is_plain_eager(x):
        return x
    *outer, inner = x.stride()
    suits = inner == 1 and x.data_ptr() % 16 == 0 and all(stride > 0 and stride % 8 == 0 for stride in outer)
    return x if suits else x.clone(memory_format=torch.contiguous_format)
