"""The sum of a token's embedding and its position's, in one pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from flashgpt.kernels import fused


def embed(
    tokens: Tensor, table: Tensor, positions: Tensor, position_table: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`table[tokens] + position_table[positions]` in `dtype`. `positions` broadcasts to `tokens`."""
    in_any_order = not torch.are_deterministic_algorithms_enabled()
    run = FusedEmbedding.apply if in_any_order and fused.can_fuse(table) else plain_embed
    return run(tokens, table, positions, position_table, dtype)


def plain_embed(
    tokens: Tensor, table: Tensor, positions: Tensor, position_table: Tensor | None, dtype: torch.dtype
) -> Tensor:
    x = F.embedding(tokens, table)
    return (x if position_table is None else x + F.embedding(positions, position_table)).to(dtype)


class FusedEmbedding(torch.autograd.Function):
    """The backward pass adds rows atomically, where PyTorch's sorts the tokens first."""

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, table: Tensor, positions: Tensor, position_table: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        from flashgpt.kernels.fused.embedding_kernel import move_rows

        x = table.new_empty((*tokens.shape, table.shape[1]), dtype=dtype)
        move_rows(x, tokens, table, positions, position_table, backward=False)
        ctx.save_for_backward(tokens, table, positions, position_table)
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor | None, ...]:
        from flashgpt.kernels.fused.embedding_kernel import move_rows

        tokens, table, positions, position_table = ctx.saved_tensors
        dtable = torch.zeros_like(table)
        dposition_table = None if position_table is None else torch.zeros_like(position_table)
        move_rows(dx.contiguous(), tokens, dtable, positions, dposition_table, backward=True)
        return None, dtable, None, dposition_table, None
