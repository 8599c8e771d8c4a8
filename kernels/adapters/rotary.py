"""Rotary position embedding from a caller's tables, as FlashAttention's cache call applies it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashgpt.kernels.checks import FLOATS, as_flag, check_shape, check_tensor
from flashgpt.kernels.fused.rotary import turn_pairs


class Tables(NamedTuple):
    cos: Tensor  # (positions, pairs); features beyond twice the pairs are not turned
    sin: Tensor
    interleaved: bool  # a pair is two neighbours, and otherwise one feature from each half
    query_places: int  # 1 if all queries stand at the first new key's position


def checked_tables(cos: Any, sin: Any, interleaved: bool, q: Tensor, query_places: int) -> Tables:
    check_tensor("rotary_cos", cos, FLOATS, q.device)
    check_tensor("rotary_sin", sin, FLOATS, q.device)
    if cos.ndim != 2 or 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(f"rotary_cos must have shape (positions, at most {q.shape[3] // 2}), got {tuple(cos.shape)}")
    check_shape("rotary_sin", sin, "like rotary_cos", cos.shape)
    return Tables(cos, sin, as_flag("rotary_interleaved", interleaved), query_places)


def rotate(x: Tensor, tables: Tables, positions: Tensor) -> Tensor:
    """`x` is (batch, seq, heads, dim), and `positions` is (batch, seq or 1)."""
    pairs, wide = tables.cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions].unsqueeze(2).to(wide) for table in (tables.cos, tables.sin))
    if tables.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    turned = x.clone()
    turned[..., first], turned[..., second] = turn_pairs(x[..., first], x[..., second], cos, sin)
    return turned
