"""Any problem as a few rectangular batches of sequences, made without waiting for the GPU.

An ordinary problem is one batch as it stands. Packed sequences are sorted by length and gathered into batches of
similar lengths, so that neither the work nor the memory grows with the square of their total.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from flashgpt.kernels.arguments import check_indices, spans_of
from flashgpt.kernels.checks import check_values
from flashgpt.kernels.problem import Problem
from flashgpt.kernels.runtime import is_free_to_read


@dataclass(frozen=True)
class Axis:
    """The queries or the keys of a batch."""

    length: int
    exists: Tensor | None = None  # (sequences, length), when some do not
    index: Tensor | None = None  # packed only: each one's place in the packed tensor, or one past its end

    def take(self, x: Tensor) -> Tensor:
        """This batch's part of `x`, which is (batch, heads, seq, dim), with zeros for what does not exist."""
        if self.index is not None:
            return (
                _with_spare_token(x).index_select(1, self.index.flatten()).unflatten(1, self.index.shape).movedim(0, 1)
            )
        return x if self.exists is None else x.masked_fill(~self.exists[:, None, :, None], 0)


@dataclass(frozen=True)
class Batch:
    problem: Problem
    queries: Axis
    keys: Axis
    shift: Tensor | int  # query i stands at position i + shift; a tensor is (sequences, 1)
    shift_bounds: tuple[int, int]
    alibi_slopes: Tensor | None

    @property
    def packed(self) -> bool:
        return self.queries.index is not None

    def operands(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.queries.take(self.problem.q), self.keys.take(self.problem.k), self.keys.take(self.problem.v)
        return q.to(dtype), k.to(dtype), v.to(dtype)


def split(problem: Problem, gaps: bool = False) -> list[Batch]:
    check_indices(problem, wait=False, gaps=gaps)
    if problem.q_starts is not None:
        return [_packed_batch(problem, *group) for group in _similar_lengths(problem)]
    queries, keys = problem.max_queries, problem.max_keys
    key_starts, key_ends = (x if x is None else x[:, None] for x in (problem.kv_starts, problem.kv_lengths))
    key_axis = Axis(keys, _between(key_starts, key_ends, keys))
    shift = (keys if key_ends is None else key_ends) - queries if problem.bottom_right else 0
    bounds = _bounds(shift, -queries, keys - queries)
    return [Batch(problem, Axis(queries), key_axis, shift, bounds, problem.alibi_slopes)]


def join(axes: Sequence[Axis], parts: Sequence[Tensor], like: Tensor, fill: Tensor | float = 0.0) -> Tensor:
    """Undo `take`. The result has the tokens of `like`, and `fill` for those that are in no sequence."""
    if axes[0].index is None:
        return parts[0]
    shape = (*like.shape[:3], parts[0].shape[3])
    whole = _with_spare_token(fill if isinstance(fill, Tensor) else parts[0].new_full(shape, fill))
    index = torch.cat([axis.index.flatten() for axis in axes if axis.index is not None])
    tokens = torch.cat([part.movedim(1, 0).flatten(1, 2) for part in parts], dim=1)
    return whole.index_copy(1, index, tokens.to(whole.dtype))[None, :, :-1]


def _with_spare_token(packed: Tensor) -> Tensor:
    """Padding is read from, and written to, one token of zeros after the last."""
    return F.pad(packed[0], (0, 0, 0, 1))


def _similar_lengths(problem: Problem) -> list[tuple[Tensor, int, int]]:
    """Groups of sequences, each with the most queries and keys that one of them can have."""
    q_starts, q_ends, k_starts, k_ends = spans_of(problem)
    q_lengths, k_lengths = q_ends - q_starts, k_ends - k_starts
    sizes, order = torch.maximum(q_lengths, k_lengths).sort(descending=True, stable=True)
    if len(order) == 0:
        return [(order, 0, 0)]
    if is_free_to_read(sizes):
        octaves = torch.frexp(sizes.double()).exponent
        groups = order.split(octaves.unique_consecutive(return_counts=True)[1].tolist())
        return [(group, int(q_lengths[group].max()), int(k_lengths[group].max())) for group in groups]

    # The lengths are unknown, but the n-th longest sequence has at most an n-th of the tokens.
    tokens = problem.q.shape[2] + (0 if q_ends is k_ends else problem.k.shape[2])
    bounded = []
    first = 0
    while first < len(order):
        size = min(tokens // (first + 1), max(problem.max_queries, problem.max_keys))
        end = max(first + 1, 2 * first, tokens // size) if size > 0 else len(order)
        check_values(sizes[first] <= size, "sequences must not overlap", wait=False)
        bounded.append((order[first:end], min(size, problem.max_queries), min(size, problem.max_keys)))
        first = end
    return bounded


def _packed_batch(problem: Problem, sequences: Tensor, queries: int, keys: int) -> Batch:
    q_starts, q_ends, k_starts, k_ends = (x[sequences, None] for x in spans_of(problem))
    key_starts = None if problem.kv_starts is None else problem.kv_starts[sequences, None]
    key_ends = k_ends - k_starts if problem.kv_lengths is None else problem.kv_lengths[sequences, None]
    query_axis = _packed_axis(q_starts, None, q_ends - q_starts, queries, problem.q.shape[2])
    key_axis = _packed_axis(k_starts, key_starts, key_ends, keys, problem.k.shape[2])

    aligned = problem.q_ends is problem.k_ends and problem.kv_lengths is None
    shift = key_ends - (q_ends - q_starts) if problem.bottom_right and not aligned else 0
    slopes = problem.alibi_slopes
    if slopes is not None and slopes.shape[0] != 1:
        slopes = slopes[sequences]
    return Batch(problem, query_axis, key_axis, shift, _bounds(shift, -queries, keys), slopes)


def _packed_axis(offsets: Tensor, starts: Tensor | None, ends: Tensor, length: int, total: int) -> Axis:
    exists = _between(starts, ends, length)
    assert exists is not None
    index = offsets + torch.arange(length, device=offsets.device)
    return Axis(length, exists, index.clamp(0, total).masked_fill(~exists, total))


def _between(starts: Tensor | None, ends: Tensor | None, length: int) -> Tensor | None:
    if starts is None:
        return None if ends is None else torch.arange(length, device=ends.device) < ends
    j = torch.arange(length, device=starts.device)
    return j >= starts if ends is None else (j >= starts) & (j < ends)


def _bounds(shift: Tensor | int, lowest: int, highest: int) -> tuple[int, int]:
    if not isinstance(shift, Tensor):
        return shift, shift
    return (int(shift.min()), int(shift.max())) if is_free_to_read(shift) and shift.numel() else (lowest, highest)
