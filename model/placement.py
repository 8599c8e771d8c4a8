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
    """The angles of rotary position embedding: `dim / 2` for each position."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, dim: int, theta: float, dtype: torch.dtype) -> "Rotation":
        frequencies = 1 / theta ** (torch.arange(0, dim, 2, dtype=dtype, device=positions.device) / dim)
        angles = positions[..., None] * frequencies
        return cls(angles.cos(), angles.sin())


class Placement(NamedTuple):
    positions: Tensor  # (seq,) or (batch, seq)
    rotation: Rotation | None
    documents: Documents | None
    cache: KVCache | None
