"""Writing new keys and values into a cache, and turning them and the queries by their slots."""

import torch
from torch import Tensor

from flashgpt.kernels import fused
from flashgpt.kernels.adapters.cache_slots import Slots, check_before_writing
from flashgpt.kernels.adapters.rotary import Tables, rotate

Pair = tuple[Tensor, Tensor]  # keys and values


def append(
    q: Tensor, new: Pair, caches: Pair, slots: Slots, tables: Tables | None, *, check: bool
) -> tuple[Tensor, Tensor]:
    """The turned queries and the new lengths. Tensors are (batch, seq, heads, dim)."""
    is_fused = fused.can_fuse(q) and q.numel() > 0 and new[0].numel() > 0
    if check:
        slots = check_before_writing(slots, kernel_asserts=is_fused)
    if not is_fused:
        return plain_append(q, new, caches, slots, tables)
    from flashgpt.kernels.adapters.append_kernel import fused_append

    return fused_append(q, new, caches, slots, tables)


def plain_append(q: Tensor, new: Pair, caches: Pair, slots: Slots, tables: Tables | None) -> tuple[Tensor, Tensor]:
    def places(count: int) -> Tensor:
        return slots.lengths[:, None] + torch.arange(count, device=q.device)

    k, v = new
    key_places = places(k.shape[1])
    if tables is not None:
        q, k = rotate(q, tables, places(tables.query_places)), rotate(k, tables, key_places)
    rows = torch.arange(len(q), device=q.device) if slots.rows is None else slots.rows
    for cache, x in zip(caches, (k, v), strict=True):
        cache[rows[:, None], key_places] = x
    return q, slots.lengths + k.shape[1]
