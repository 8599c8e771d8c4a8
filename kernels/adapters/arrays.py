"""The algorithm of `tiled` for study: its step and its loop, on tensors or NumPy arrays."""

import functools
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from flashgpt.kernels.attention import attention
from flashgpt.kernels.backends import online_softmax
from flashgpt.kernels.checks import FLOATS, check_tensor

Array = TypeVar("Array", Tensor, np.ndarray)


def online_softmax_step(
    m: Array | float, l: Array | float, acc: Array | float, scores: Array, v_block: Array
) -> tuple[Array, Array, Array]:
    """Fold one block of keys into a running softmax, and return the new `(m, l, acc)`. No input is written.

    `scores` is (..., queries, keys) and `v_block` is (..., keys, dim). The running max `m` and sum `l` are
    (..., queries), with or without a last axis of 1, and `acc` is (..., queries, dim). Start from `(-inf, 0, 0)`.
    After the last block, the output is `acc / l` and the log-sum-exp is `m + log(l)`.
    """
    block: Tensor = _to_tensor(scores)
    values: Tensor = _to_tensor(v_block)
    state: list[Tensor | float] = [_to_tensor(x) for x in (m, l, acc)]
    check_tensor("scores", block, FLOATS)
    check_tensor("v_block", values, FLOATS, block.device)
    if block.ndim < 1 or values.ndim < 2 or block.shape[-1] != values.shape[-2]:
        raise ValueError(
            "scores must have shape (..., queries, keys) and v_block (..., keys, dim), "
            f"got {tuple(block.shape)} and {tuple(values.shape)}"
        )
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in (block, values, *state) if isinstance(x, Tensor)))
    peak, total, weighted = (torch.as_tensor(x, dtype=dtype, device=block.device) for x in state)
    has_last_axis = peak.ndim == block.ndim
    if not has_last_axis:
        peak, total = peak[..., None], total[..., None]
    if block.shape[-1] == 0:  # a maximum needs an entry, and a hidden key changes nothing
        block = block.new_full((*block.shape[:-1], 1), -torch.inf)
        values = values.new_zeros(*values.shape[:-2], 1, values.shape[-1])

    peak, total, weighted = online_softmax.step(peak, total, weighted, block.to(dtype), values.to(dtype))
    if not has_last_axis:
        peak, total = peak[..., 0], total[..., 0]
    return _like(scores, peak), _like(scores, total), _like(scores, weighted)


def tiled_attention(q: Array, k: Array, v: Array, block_size: int, causal: bool = False) -> tuple[Array, Array]:
    """The output and the log-sum-exp, by `tiled`. They do not depend on `block_size`, except for rounding."""
    out, lse = attention(
        *map(_to_tensor, (q, k, v)), causal=causal, return_lse=True, backend="tiled", block_size=block_size
    )
    return _like(q, out), _like(q, lse)


def _to_tensor(x: Any) -> Any:
    # The copy admits arrays that are read-only or run backwards.
    return torch.from_numpy(np.array(x, order="C")) if isinstance(x, (np.ndarray, np.generic)) else x


def _like(example: Any, result: Tensor) -> Any:
    return result.numpy(force=True) if isinstance(example, np.ndarray) else result
