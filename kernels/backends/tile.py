"""What the options say about a rectangle of query-key pairs: which are visible, what is added, which are dropped."""

import functools
import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from flashgpt.kernels.backends.batches import Axis, Batch
from flashgpt.kernels.backends.dropout import keep_mask


@dataclass(frozen=True)
class Tile:
    """Results broadcast to (sequences, heads, rows, columns), and are None when there is nothing to apply."""

    batch: Batch
    rows: slice
    columns: slice

    @staticmethod
    def whole(batch: Batch) -> "Tile":
        return Tile(batch, slice(0, batch.queries.length), slice(0, batch.keys.length))

    def visible(self) -> Tensor | None:
        batch, problem = self.batch, self.batch.problem
        lowest_shift, highest_shift = batch.shift_bounds
        farthest_back = self.rows.stop - 1 + highest_shift - self.columns.start
        farthest_ahead = self.columns.stop - 1 - (self.rows.start + lowest_shift)
        conditions = []
        if problem.left is not None and farthest_back > problem.left:
            conditions.append(self._positions() - problem.left <= self._range(self.columns))
        if problem.right is not None and farthest_ahead > problem.right:
            conditions.append(self._range(self.columns) <= self._positions() + problem.right)
        if batch.queries.exists is not None:
            conditions.append(batch.queries.exists[:, None, self.rows, None])
        if batch.keys.exists is not None:
            conditions.append(batch.keys.exists[:, None, None, self.columns])
        if problem.mask is not None:
            conditions.append(self._part_of(problem.mask))
        return functools.reduce(operator.and_, conditions) if conditions else None

    def bias(self) -> Tensor | None:
        """The caller's bias and ALiBi's."""
        given, slopes = self.batch.problem.bias, self.batch.alibi_slopes
        bias = None if given is None else self._part_of(given)
        if slopes is None:
            return bias
        alibi = -slopes[:, :, None, None] * (self._positions() - self._range(self.columns)).abs()
        return alibi if bias is None else bias + alibi

    def dropout_factors(self, dtype: torch.dtype) -> Tensor | None:
        problem = self.batch.problem
        if problem.seed is None:
            return None
        i = self._places(self.batch.queries, self.rows)[:, None, :, None]
        j = self._places(self.batch.keys, self.columns)[:, None, None, :]
        keep = keep_mask(problem.seed, problem.dropout, problem.q.shape[0], problem.q.shape[1], i, j)
        return keep.to(dtype) / (1 - problem.dropout)

    def accumulate(self, total: Tensor, part: Tensor) -> None:
        """Add this tile's `part` to `total`, which is shaped like the bias. Invisible pairs must hold zero."""
        summed = part.sum_to_size(self._part_of(total).shape)
        if self.batch.packed:
            total.index_put_(self._packed_index(total), summed, accumulate=True)
        else:
            self._part_of(total).add_(summed)

    def _part_of(self, pairs: Tensor) -> Tensor:
        if self.batch.packed:
            return pairs[self._packed_index(pairs)]
        rows = slice(None) if pairs.shape[2] == 1 else self.rows
        columns = slice(None) if pairs.shape[3] == 1 else self.columns
        return pairs[:, :, rows, columns]

    def _packed_index(self, pairs: Tensor) -> tuple[Tensor, ...]:
        _, heads, queries, keys = pairs.shape
        zero = self._range(slice(0, 1))
        i = zero if queries == 1 else self._places(self.batch.queries, self.rows)[:, None, :, None]
        j = zero if keys == 1 else self._places(self.batch.keys, self.columns)[:, None, None, :]
        return zero, self._range(slice(0, heads))[None, :, None, None], i.clamp(max=queries - 1), j.clamp(max=keys - 1)

    def _places(self, axis: Axis, span: slice) -> Tensor:
        """Indices into the caller's tensors, (sequences or 1, span)."""
        return self._range(span)[None] if axis.index is None else axis.index[:, span]

    def _positions(self) -> Tensor:
        return (self._range(self.rows)[None] + self.batch.shift)[:, None, :, None]

    def _range(self, span: slice) -> Tensor:
        return torch.arange(span.start, span.stop, device=self.batch.problem.q.device)
