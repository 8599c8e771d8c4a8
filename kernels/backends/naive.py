"""Attention as it is defined: the whole matrix of scores, a softmax, and autograd for the gradients."""

import math

import torch
from torch import Tensor

from flashgpt.kernels.backends.batches import Batch, join, split
from flashgpt.kernels.backends.tile import Tile
from flashgpt.kernels.problem import Problem
from flashgpt.kernels.runtime import without_autocast


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp."""
    batches = split(problem)
    with without_autocast(problem.q):
        results = [_attend_batch(batch) for batch in batches]
    queries = [batch.queries for batch in batches]
    out = join(queries, [out for out, _ in results], problem.q)
    lse = join(queries, [lse for _, lse in results], problem.q, fill=-math.inf)
    return out.to(problem.q.dtype), lse.squeeze(-1)


def _attend_batch(batch: Batch) -> tuple[Tensor, Tensor]:
    problem, pairs = batch.problem, Tile.whole(batch)
    q, k, v = batch.operands(torch.promote_types(problem.q.dtype, torch.float32))
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))

    scores = (problem.scale * q) @ k.mT
    if problem.softcap is not None:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    if (bias := pairs.bias()) is not None:
        scores = scores + bias
    if (visible := pairs.visible()) is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    if problem.sinks is not None:  # one more key, which has no value
        scores = torch.cat([scores, problem.sinks[:, None, None].expand(*q.shape[:3], 1)], dim=-1)

    # A softmax of nothing is 0 / 0. Give such a row any finite scores, and overwrite its results.
    sees_nothing = (scores == -math.inf).all(dim=-1, keepdim=True)
    scores = scores.masked_fill(sees_nothing, 0)
    weights = scores.softmax(dim=-1)[..., : k.shape[2]]
    if (factors := pairs.dropout_factors(weights.dtype)) is not None:
        weights = weights * factors

    out, lse = weights @ v, scores.logsumexp(dim=-1, keepdim=True)
    return out.masked_fill(sees_nothing, 0), lse.masked_fill(sees_nothing, -math.inf)
