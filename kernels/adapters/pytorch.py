"""PyTorch's `scaled_dot_product_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from flashgpt.kernels.arguments import MAX_DIM
from flashgpt.kernels.attention import attention
from flashgpt.kernels.checks import check_broadcast, check_heads
from flashgpt.kernels.problem import UnsupportedError
from flashgpt.kernels.runtime import follow_autocast


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` on `(..., heads, seq, dim)`, by `attention`.

    Raises:
        RuntimeError: An argument is wrong, as in PyTorch.
        UnsupportedError: PyTorch takes the arguments, but they are nested tensors or have a dim over 256.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.is_nested:
            raise UnsupportedError(f"{name} is a nested tensor: pass its values and offsets to flash_attn_varlen_func")
        if x.ndim < 2:
            raise RuntimeError(f"{name} must have shape (..., seq, dim), got {tuple(x.shape)}")
        if x.shape[-1] > MAX_DIM:
            raise UnsupportedError(f"the head dim of {name} must be at most {MAX_DIM}, got {x.shape[-1]}")
    options: dict[str, Any] = {"causal": is_causal, "scale": scale, "dropout": 0.0 if dropout_p == 1 else dropout_p}
    if attn_mask is not None:
        options |= _mask_options(attn_mask, is_causal, query, key)
    try:
        if _needs_no_broadcast(query, key, value, enable_gqa):
            out = attention(query, key, value, **options)
        else:
            out = _attend_broadcast(query, key, value, enable_gqa, options)
    except (TypeError, ValueError) as error:
        raise RuntimeError(*error.args) from None
    return out * 0 if dropout_p == 1 else out


def _mask_options(mask: Any, is_causal: bool, query: Tensor, key: Tensor) -> dict[str, Any]:
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor, got {type(mask).__name__}")
    if type(mask) is not Tensor:
        from torch.nn.attention.bias import CausalBias, CausalVariant  # imports the compiler, which takes a second

        if isinstance(mask, CausalBias):
            if is_causal:
                raise ValueError("a CausalBias must not be combined with is_causal=True")
            made_for, lengths = (mask.seq_len_q, mask.seq_len_kv), (query.shape[-2], key.shape[-2])
            if mask.variant == CausalVariant.UPPER_LEFT or mask.seq_len_q == mask.seq_len_kv:
                return {"causal": True}
            if made_for != lengths:
                raise RuntimeError(f"attn_mask was made for the lengths {made_for}, got {lengths}")
            return {"causal": True, "align": "bottom_right"}

    if is_causal and query.ndim != 4:  # with four axes, PyTorch's fused kernels apply both
        raise RuntimeError("attn_mask must not be combined with is_causal=True")
    if mask.dtype == torch.bool:
        return {"mask": mask}
    if mask.dtype not in (torch.float32, query.dtype) and len({x.dtype for x in follow_autocast(query, mask)}) > 1:
        raise RuntimeError(f"attn_mask must have dtype bool, float32 or that of query, {query.dtype}, got {mask.dtype}")
    return {"bias": mask}


def _needs_no_broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    q, k, v = query.shape, key.shape, value.shape
    return len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])


def _attend_broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, options: dict[str, Any]) -> Tensor:
    """The third axis from the end is the heads, and all before it become one batch axis."""
    axes = max(query.ndim, key.ndim, value.ndim)
    if enable_gqa and min(query.ndim, key.ndim, value.ndim) < 3:
        raise ValueError("with enable_gqa, query, key and value must have shape (..., heads, seq, dim)")
    q, k, v = (x[(None,) * (max(axes, 4) - x.ndim)] for x in (query, key, value))
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    heads = q.shape[-3]
    if enable_gqa:
        check_heads(heads, k.shape[-3])
        check_heads(heads, v.shape[-3])
    else:
        [heads] = torch.broadcast_shapes([heads], k.shape[-3:-2], v.shape[-3:-2])
    key_heads = k.shape[-3] if k.shape[-3] == v.shape[-3] else heads
    q, k, v = (_flatten(x, batch, count) for x, count in ((q, heads), (k, key_heads), (v, key_heads)))

    pairs = (*batch, heads, q.shape[2], k.shape[2])
    for name in ("mask", "bias"):
        if (x := options.get(name)) is not None:
            check_broadcast("attn_mask", x, pairs[-axes:])
            if x.ndim > 3:
                shared = math.prod(x.shape[:-3]) == 1
                options[name] = x.flatten(0, -4) if shared else _flatten(x, batch, x.shape[-3])
    return attention(q, k, v, **options).view((*pairs[:-1], v.shape[3])[-axes:])


def _flatten(x: Tensor, batch: torch.Size, heads: int) -> Tensor:
    """`x` as (batch, heads, rows, columns): a view, unless an axis is broadcast beside one that is not."""
    if x.shape[-3] not in (1, heads):
        x = x.repeat_interleave(heads // x.shape[-3], dim=-3)
    return x.expand(*batch, heads, *x.shape[-2:]).flatten(0, -4)
