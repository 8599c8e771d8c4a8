"""Self-attention straight from the output of a fused query-key-value projection."""

from typing import Any

import torch
from torch import Tensor

from flashgpt.kernels import autograd
from flashgpt.kernels.arguments import build_problem
from flashgpt.kernels.attention import attention, choose_backend
from flashgpt.kernels.backends.batches import split
from flashgpt.kernels.backends.dropout import with_seed
from flashgpt.kernels.backends.tile import Tile
from flashgpt.kernels.checks import FLOATS, as_flag, as_integer, check_tensor
from flashgpt.kernels.problem import Problem
from flashgpt.kernels.runtime import follow_autocast, is_plain_eager
from flashgpt.kernels.unfused.scores import qk_scores
from flashgpt.kernels.unfused.softmax import scaled_softmax


def self_attention(
    qkv: Tensor,
    head_size: int,
    *,
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    past: tuple[Tensor, Tensor] | None = None,
    flash: bool = True,
    backend: str = "auto",
) -> Tensor:
    """(batch, seq, 3 * width) in, as all queries, then all keys, then all values; (batch, seq, width) out.

    `past` holds the keys and values of earlier tokens, each (batch, heads, earlier, head_size). The other options are
    those of `attention`. `flash=False` runs `qk_scores` and `scaled_softmax` in place of `backend`, and rounds after
    each step as eager PyTorch does.
    """
    check_tensor("qkv", qkv, FLOATS)
    head_size = as_integer("head_size", head_size, 1)
    if qkv.ndim != 3 or qkv.shape[2] % (3 * head_size) != 0:
        raise ValueError(
            f"qkv must have shape (batch, seq, 3 * heads * head_size), got {tuple(qkv.shape)} for head_size {head_size}"
        )
    q, k, v = (x.transpose(1, 2) for x in qkv.unflatten(2, (3, qkv.shape[2] // (3 * head_size), head_size)).unbind(2))
    if past is not None:
        _check_past(past, k)
        k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)

    options: dict[str, Any] = {"scale": scale, "causal": causal, "mask": mask, "alibi_slopes": alibi_slopes}
    if as_flag("flash", flash):
        out = attention(q, k, v, align="bottom_right", backend=backend, **options)
    else:
        out = _unfused(build_problem(q, k, v, align="bottom_right", **options))
    return out.transpose(1, 2).flatten(2)


def split_heads(qkv: Tensor, key_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """`q`, `k` and `v`, as views of (batch, heads + 2 * key_heads, seq, dim)."""
    q, k, v = qkv.split([qkv.shape[1] - 2 * key_heads, key_heads, key_heads], dim=1)
    return q, k, v


def fused_attention(qkv: Tensor, key_heads: int, *, backend: str = "auto", **options: Any) -> Tensor:
    """`attention` on the result of `split_heads`. `tiled` and `triton` write the gradient of `qkv` with no copy."""
    if is_plain_eager(qkv) and options.get("bias") is None:
        (qkv,) = follow_autocast(qkv)
        problem = build_problem(*split_heads(qkv.detach(), key_heads), **options)
        if (chosen := choose_backend(backend, problem)) in ("tiled", "triton"):
            return autograd.attend_fused(qkv, chosen, with_seed(problem))
    return attention(*split_heads(qkv, key_heads), backend=backend, **options)


def _unfused(problem: Problem) -> Tensor:
    [batch] = split(problem)
    pairs = Tile.whole(batch)
    scores = qk_scores(problem.q, problem.k, 1.0) * problem.scale
    if (bias := pairs.bias()) is not None:
        scores = scores + bias.to(scores.dtype)
    return scaled_softmax(scores, 1.0, pairs.visible()) @ problem.v


def _check_past(past: tuple[Tensor, Tensor], k: Tensor) -> None:
    if not isinstance(past, (tuple, list)) or len(past) != 2:
        raise TypeError(f"past must be a pair of tensors (k, v), got {type(past).__name__}")
    batch, heads, _, head_size = k.shape
    for x in past:
        check_tensor("past", x, (k.dtype,), k.device)
        if x.ndim != 4 or x.shape != (batch, heads, past[0].shape[2], head_size):
            raise ValueError(
                f"past must be two tensors of shape ({batch}, {heads}, earlier, {head_size}), got {tuple(x.shape)}"
            )
