"""The step that lets a softmax-weighted sum see its keys one block at a time."""

import math

import torch
from torch import Tensor


def step(
    m: Tensor, l: Tensor, acc: Tensor, scores: Tensor, v_block: Tensor, factors: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Fold a block into each row's running max `m` and sum `l`, both (..., rows, 1), and its accumulator.

    `factors`, from dropout, weigh the values but not the sum.
    """
    new_m = torch.maximum(m, scores.amax(dim=-1, keepdim=True))
    origin = new_m.masked_fill(new_m == -math.inf, 0)  # -inf - -inf would be NaN
    decay = (m - origin).exp()
    weights = (scores - origin).exp_()
    new_l = decay * l + weights.sum(dim=-1, keepdim=True)
    if factors is not None:
        weights = weights * factors
    return new_m, new_l, decay * acc + weights @ v_block
