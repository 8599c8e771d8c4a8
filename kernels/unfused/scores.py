"""The matrix of attention scores."""

from typing import Any

from torch import Tensor

from flashgpt.kernels.checks import FLOATS, as_finite, check_heads, check_tensor
from flashgpt.kernels.operators import define_operator
from flashgpt.kernels.runtime import follow_autocast, require_triton


def qk_scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """`scale * q @ k.mT` for (batch, heads, seq, dim) tensors with any strides, with autograd.

    Sums and scales in fp32, and rounds once. `k` may have fewer heads than `q`.
    """
    check_tensor("q", q, FLOATS[:3])
    check_tensor("k", k, FLOATS[:3], q.device)
    q, k = follow_autocast(q, k)
    check_tensor("k", k, (q.dtype,))
    if q.ndim != 4 or k.ndim != 4 or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise ValueError(
            "q and k must have shape (batch, heads, seq, dim) with the same batch and dim, "
            f"got {tuple(q.shape)} and {tuple(k.shape)}"
        )
    check_heads(q.shape[1], k.shape[1])
    return _scores(q, k, as_finite("scale", scale))


def _forward(q: Tensor, k: Tensor, scale: float) -> Tensor:
    require_triton(q)
    from flashgpt.kernels.unfused import scores_kernel

    return scores_kernel.forward(q, k, scale)


def _allocate(q: Tensor, k: Tensor, scale: float) -> Tensor:
    return q.new_empty(*q.shape[:3], k.shape[2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, ctx.scale = inputs
    ctx.save_for_backward(q, k)


def _input_gradients(ctx: Any, dscores: Tensor) -> tuple[Tensor, Tensor, None]:
    q, k = ctx.saved_tensors
    batch, key_heads, keys, dim = k.shape
    rows = q.shape[1] // max(key_heads, 1) * q.shape[2]  # the queries of all the heads that share a key head
    dscores = dscores.reshape(batch, key_heads, rows, keys)
    dq = _scores(dscores, k.mT, ctx.scale).view(q.shape)
    dk = _scores(dscores.mT, q.reshape(batch, key_heads, rows, dim).mT, ctx.scale)
    return dq, dk, None


_scores = define_operator(
    "qk_scores",
    "(Tensor q, Tensor k, float scale) -> Tensor",
    _forward,
    _allocate,
    operands=2,
    save=_save,
    backward=_input_gradients,
)
