"""Where the tokens of one forward pass stand: worked out once, and read by every layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from flashgpt.model.cache import KVCache


class Documents(NamedTuple):
    """The documents in a batch. None runs from one row into the next."""

    offsets: Tensor  # (documents + 1,) where each starts, with the rows laid end to end
    positions: Tensor  # (batch, seq) of each token within its document


class Rotation(NamedTuple):
    """Rotary position embedding. Component `i` of a head pairs with `i + dim / 2`, as in Llama's published weights."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, dim: int, theta: float, dtype: torch.dtype) -> "Rotation":
        frequencies = 1 / theta ** (torch.arange(0, dim, 2, dtype=dtype, device=positions.device) / dim)
        angles = positions[..., None, None] * frequencies
        return cls(angles.cos(), angles.sin())

    def apply(self, x: Tensor) -> Tensor:
        """`x` is `(batch, seq, head, dim)`."""
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin], -1).to(x.dtype)


class Placement(NamedTuple):
    positions: Tensor  # (seq,) or (batch, seq)
    rotation: Rotation | None
    documents: Documents | None
    cache: KVCache | None
