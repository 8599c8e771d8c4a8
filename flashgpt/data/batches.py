"""Windows of a corpus, on the device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from flashgpt.data.corpus import Corpus


class Batch(NamedTuple):
    tokens: Tensor  # (batch, seq)
    targets: Tensor  # the token that follows each


@dataclass(frozen=True)
class Batches:
    corpus: Corpus
    size: int
    context: int
    seed: int
    device: torch.device

    def train(self, step: int) -> Batch:
        """A function of the seed and the step alone, so that any run can be given any step's batch again."""
        rng = np.random.default_rng([self.seed, step])
        return self._windows(self.corpus.train, rng.integers(len(self.corpus.train) - self.context, size=self.size))

    def validation(self, count: int) -> Iterator[Batch]:
        """Up to `count` batches of windows that do not overlap, spread evenly over the held-out text."""
        available = (len(self.corpus.validation) - 1) // self.context
        used = min(available, count * self.size)
        starts = np.arange(used) * available // used * self.context
        for first in range(0, used, self.size):
            yield self._windows(self.corpus.validation, starts[first : first + self.size])

    def _windows(self, stream: np.ndarray, starts: np.ndarray) -> Batch:
        windows = torch.from_numpy(sliding_window_view(stream, self.context + 1)[starts].astype(np.int64))
        if self.device.type == "cuda":  # only a copy from pinned memory leaves the CPU free to run ahead
            windows = windows.pin_memory().to(self.device, non_blocking=True)
        return Batch(windows[:, :-1], windows[:, 1:])
