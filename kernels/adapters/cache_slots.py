"""Where each sequence lives in a key-value cache, checked before anything is written there."""

from typing import NamedTuple

import torch
from torch import Tensor

from flashgpt.kernels.arguments import per_sequence
from flashgpt.kernels.checks import as_integer, check_values
from flashgpt.kernels.operators import define_operator
from flashgpt.kernels.runtime import is_free_to_read

_FULL = "the cache is full: cache_seqlens and the new tokens must fit in its slots, and in the rotary tables if any"


class Slots(NamedTuple):
    """Sequence `s` has the slots `leftpad[s] <= j < lengths[s]` of row `rows[s]`."""

    lengths: Tensor
    rows: Tensor | None
    leftpad: Tensor | None


def find_slots(
    lengths: int | Tensor | None,
    rows: Tensor | None,
    leftpad: Tensor | None,
    q: Tensor,
    cache_rows: int,
    room: int,
    appends: bool,
) -> Slots:
    """`room` is the greatest length that is allowed, and the one that None stands for."""
    batch = q.shape[0]
    has_tensors = isinstance(lengths, Tensor) or rows is not None or leftpad is not None
    if not isinstance(lengths, Tensor):
        if (length := room if lengths is None else as_integer("cache_seqlens", lengths, 0)) > room:
            raise ValueError(_FULL)
        lengths = q.new_full((batch,), length, dtype=torch.int32)
    slots = Slots(
        per_sequence("cache_seqlens", lengths, q, batch),
        None if rows is None else per_sequence("cache_batch_idx", rows, q, batch),
        None if leftpad is None else per_sequence("cache_leftpad", leftpad, q, batch),
    )
    if appends and has_tensors:
        return slots._replace(lengths=_checked_lengths(*slots, cache_rows, room))
    if rows is not None or is_free_to_read(q):  # otherwise the kernels' own checks are enough
        _check(slots, cache_rows, room, wait=is_free_to_read(q))
    return slots


def places_from(starts: Tensor, count: int) -> Tensor:
    return starts[:, None] + torch.arange(count, device=starts.device)


def _check(slots: Slots, cache_rows: int, room: int, *, wait: bool) -> None:
    lengths, rows, leftpad = (x.cpu() if wait and x is not None else x for x in slots)
    assert lengths is not None
    check_values(lengths >= 0, "cache_seqlens must not be negative", wait=wait)
    check_values(lengths <= room, _FULL, wait=wait)
    if rows is not None:
        check_values((rows >= 0) & (rows < cache_rows), "cache_batch_idx must name rows of the cache", wait=wait)
    if leftpad is not None:
        check_values((leftpad >= 0) & (leftpad <= lengths), "cache_leftpad must be from 0 to cache_seqlens", wait=wait)


def _check_and_copy(lengths: Tensor, rows: Tensor | None, leftpad: Tensor | None, cache_rows: int, room: int) -> Tensor:
    """An operator whose result the writes depend on, so that compiled code too checks before it writes.

    It waits for the GPU where it can, because a failed assertion takes the cache down with the CUDA context.
    """
    is_captured = lengths.is_cuda and torch.cuda.is_current_stream_capturing()
    _check(Slots(lengths, rows, leftpad), cache_rows, room, wait=not is_captured)
    return lengths.clone()


_checked_lengths = define_operator(
    "checked_cache_lengths",
    "(Tensor lengths, Tensor? rows, Tensor? leftpad, SymInt cache_rows, SymInt room) -> Tensor",
    _check_and_copy,
    lambda lengths, *others: torch.empty_like(lengths),
    operands=1,
)
