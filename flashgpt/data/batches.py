"""Windows of a token stream, shared out over ranks and micro-batches, on the device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flashgpt.data.tokens import TokenStream
from flashgpt.model import NO_TARGET, Documents

LEAST_SEPARATORS = 4


class MicroBatch(NamedTuple):
    """The arguments of the model."""

    tokens: Tensor  # (rows, context)
    targets: Tensor  # the token that follows each
    documents: Documents | None = None


class Batch(NamedTuple):
    parts: list[MicroBatch]  # this rank's
    targets: int  # how many tokens are predicted, over all ranks


@dataclass(frozen=True)
class Windows:
    """A window is `context` tokens and the one after them. It is named by its start."""

    stream: TokenStream
    context: int
    device: torch.device
    document_mask: bool
    rank: int = 0
    ranks: int = 1

    @property
    def is_packed(self) -> bool:
        return self.document_mask and self.stream.has_many_documents

    def random_starts(self, count: int, seed: int, step: int) -> np.ndarray:
        """A function of its arguments alone, so that any step's batch can be made again, on any number of ranks."""
        # NumPy keeps SeedSequence the same from release to release, which it does not promise of Generator.
        draws = np.random.SeedSequence(seed, spawn_key=(step,)).generate_state(count, np.uint64)
        return (draws % np.uint64(len(self.stream) - self.context)).astype(np.int64)

    def even_starts(self, most: int | None = None) -> np.ndarray:
        """Windows that predict every token once or, if that takes more than `most`, an even spread of them."""
        available = math.ceil((len(self.stream) - 1) / self.context)
        used = min(available, most or available)
        return np.arange(used) * available // used * self.context

    def count_targets(self, starts: np.ndarray) -> int:
        return int(np.minimum(self.context, len(self.stream) - 1 - starts).sum())

    def batch(self, starts: np.ndarray, most_rows: int | None = None) -> Batch:
        """For a GPU, empty documents round the count up, so that a few recorded steps fit every batch."""
        is_rounded = self.is_packed and self.device.type == "cuda"
        separators = self._room_for_separators(starts, most_rows) if is_rounded else 0
        parts = [self._micro_batch(part, rows, separators) for part, rows in self._parts(starts, most_rows)]
        return Batch(parts, self.count_targets(starts))

    def micro_batches(self, starts: np.ndarray, most_rows: int | None = None) -> Iterator[MicroBatch]:
        return (self._micro_batch(part, rows) for part, rows in self._parts(starts, most_rows))

    def _parts(self, starts: np.ndarray, most_rows: int | None) -> Iterator[tuple[np.ndarray, int]]:
        """This rank's starts, in parts, each with its number of rows.

        Ranks must stay in step, so all get as many parts of one shape, with padding to fill them.
        """
        share = math.ceil(len(starts) / self.ranks)
        count = math.ceil(share / (most_rows or share))
        for part in np.array_split(starts[self.rank :: self.ranks], count):
            yield part, math.ceil(share / count)

    def _room_for_separators(self, starts: np.ndarray, most_rows: int | None) -> int:
        """A power of two that holds any part's. It depends on this batch alone, so a resumed run finds the same."""
        counts = [len(self._separators(part)) for part, _ in self._parts(starts, most_rows)]
        return 1 << (max(LEAST_SEPARATORS, *counts) - 1).bit_length()

    def _separators(self, starts: np.ndarray) -> list[int]:
        """Their places, with the rows laid end to end."""
        within = (self.stream.separators_within(start, start + self.context).tolist() for start in starts)
        return [row * self.context + place for row, places in enumerate(within) for place in places]

    def _micro_batch(self, starts: np.ndarray, rows: int, least_separators: int = 0) -> MicroBatch:
        tokens = np.zeros((rows, self.context), dtype=np.int64)
        targets = np.full_like(tokens, NO_TARGET)
        for row, start in enumerate(starts):
            window = self.stream.tokens[start : start + self.context + 1]
            length = len(window) - 1  # less than the context at the end of the stream
            tokens[row, :length], targets[row, :length] = window[:-1], window[1:]
        documents = self._documents(starts, rows, least_separators) if self.is_packed else None
        return MicroBatch(self._to_device(tokens), self._to_device(targets), documents)

    def _documents(self, starts: np.ndarray, rows: int, least_separators: int) -> Documents:
        """A separator opens the document after it, so that not even a first token is predicted from another's text."""
        separators = self._separators(starts)
        empty = [rows * self.context] * (least_separators - len(separators))
        offsets = np.sort([*range(0, (rows + 1) * self.context, self.context), *separators, *empty])
        positions = np.arange(rows * self.context) - np.repeat(offsets[:-1], np.diff(offsets))
        return Documents(self._to_device(offsets.astype(np.int32)), self._to_device(positions.reshape(rows, -1)))

    def _to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        # Only a copy from pinned memory leaves the CPU free to run ahead.
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor
