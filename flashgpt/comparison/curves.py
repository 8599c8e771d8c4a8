"""Loss curves: each backend trained from the same weights on the same batches."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from flashgpt.hardware import INTERPRETER
from flashgpt.training.loop import run_steps
from flashgpt.training.trainer import Trainer

# Once rounding has grown into chaos, a correct backend is just one more seed, and may be the farthest of them.
SEED_FACTOR = 2
EARLY_STEPS = 100


@dataclass(frozen=True)
class Curve:
    backend: str
    kernel: str
    losses: list[float]
    val_loss: float
    tokens_per_second: float | None  # None in the interpreter, whose speed says nothing about the kernels

    def gaps(self, other: "Curve") -> list[float]:
        return gaps(self.losses, other.losses)

    def mean_gap(self, other: "Curve") -> float:
        return statistics.fmean(self.gaps(other))

    def early_gap(self, other: "Curve") -> float:
        return max(self.gaps(other)[:EARLY_STEPS])


def gaps(losses: Sequence[float], others: Sequence[float]) -> list[float]:
    """The distance at each step, for two curves that start together. A loss that is not finite is infinitely far."""
    distances = (abs(loss - other) for loss, other in zip(losses, others, strict=False))
    return [math.inf if math.isnan(distance) else distance for distance in distances]


def train_curve(trainer: Trainer, on_step: Callable[[], None]) -> Curve:
    kernel = trainer.kernel
    records = []
    for record in run_steps(trainer):
        records.append(record)
        on_step()
    speeds = [record.tokens_per_second for record in records if record.tokens_per_second]
    speed = statistics.median(speeds) if speeds and kernel != INTERPRETER else None
    val_loss = records[-1].val_loss
    assert val_loss is not None, "the last step always validates"
    return Curve(trainer.config.attention.backend, kernel, [record.loss for record in records], val_loss, speed)


def copy_weights(trainer: Trainer) -> dict[str, Tensor]:
    """A copy on the CPU, where it does not count towards a GPU's peak memory."""
    return {name: weight.to("cpu", copy=True) for name, weight in trainer.model.state_dict().items()}
