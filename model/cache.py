"""The keys and values of the tokens that a model has already read."""

import torch
from torch import Tensor


class KVCache:
    """Its tensors never move or change shape, so every decoding step runs the same kernels on the same memory."""

    def __init__(self, capacity: int, batch: int, device: torch.device) -> None:
        self.capacity = capacity
        self.used = 0
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)  # `used`, where the kernels can read it
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def reserve(self, count: int) -> Tensor:
        """Makes room for `count` more tokens in every row, and returns their positions."""
        if self.used + count > self.capacity:
            raise ValueError(f"{count} more tokens do not fit a cache that holds {self.used} of {self.capacity}")
        positions = self.lengths[0] + torch.arange(count, device=self.lengths.device)
        self.used += count
        self.lengths += count
        return positions

    def store(self, layer: int, positions: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Writes a layer's new keys and values, and returns all of its slots, of which `lengths` are filled."""
        if layer not in self._layers:
            batch, heads, _, dim = k.shape
            shape = (batch, heads, self.capacity, dim)
            self._layers[layer] = k.new_zeros(shape), v.new_zeros(shape)
        keys, values = self._layers[layer]
        return keys.index_copy_(2, positions, k), values.index_copy_(2, positions, v)
