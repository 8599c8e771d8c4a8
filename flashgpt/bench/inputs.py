"""The tensors of an attention case, and which keys each query sees."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from flashgpt.config.bench import CaseOptions

Layout = Callable[[Tensor], Tensor]
"""Views a (batch, seq, heads, dim) tensor as an implementation takes it."""


@dataclass(frozen=True)
class Call:
    """An implementation that is ready to run. No reshaping is left in it, which would count as its host time."""

    forward: Callable[[], Tensor]
    operands: list[Tensor]  # q, k and v, in its layout
    layout: Layout
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    kernel: str = ""


@dataclass(frozen=True)
class Inputs:
    """`q`, `k` and `v` are (batch, seq, heads, dim), as a model's projections leave them."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None  # (1, heads, queries, keys)
    slopes: Tensor | None
    options: CaseOptions

    @property
    def queries(self) -> int:
        return self.q.shape[1]

    @property
    def keys(self) -> int:
        return self.k.shape[1]

    @property
    def shift(self) -> int:
        """The position of the first query."""
        return self.keys - self.queries

    @property
    def is_grouped(self) -> bool:
        return self.q.shape[2] != self.k.shape[2]

    @property
    def needs_band(self) -> bool:
        """Whether keys are hidden in a way that SDPA's `is_causal` cannot say."""
        return self.options.window != [None, None] or (self.options.causal and self.shift > 0)

    def operands(self, layout: Layout) -> list[Tensor]:
        """Leaves for autograd that share the memory of `q`, `k` and `v`."""
        return [layout(x).detach().requires_grad_(self.options.backward) for x in (self.q, self.k, self.v)]

    def leaves(self, call: Call) -> list[Tensor]:
        """All that gets a gradient."""
        return call.operands if self.bias is None else [*call.operands, self.bias]

    def offsets(self, lengths: list[int]) -> Tensor:
        return torch.tensor([0, *lengths], device=self.q.device).cumsum(0).int()

    def visible(self, rows: Tensor) -> Tensor:
        """Boolean, (rows, keys)."""
        first, last = (ends.to(rows.device)[rows, None] for ends in key_ranges(self.keys, self.options))
        columns = torch.arange(self.keys, device=rows.device)
        return (first <= columns) & (columns <= last)

    def distances(self, rows: Tensor) -> Tensor:
        return (rows[:, None] + self.shift - torch.arange(self.keys, device=rows.device)).abs()


def reach(options: CaseOptions) -> tuple[int | None, int | None]:
    """How far a query sees back and ahead."""
    back, ahead = options.window
    return back, 0 if options.causal else ahead


def key_ranges(keys: int, options: CaseOptions) -> tuple[Tensor, Tensor]:
    """The first and the last key that each query sees."""
    positions = torch.arange(keys - (options.queries or keys), keys)
    lengths = torch.tensor(options.documents or [keys])
    ends = lengths.cumsum(0)
    document = torch.bucketize(positions, ends, right=True)
    back, ahead = (keys if limit is None else limit for limit in reach(options))
    return (ends - lengths)[document].maximum(positions - back), (ends - 1)[document].minimum(positions + ahead)
