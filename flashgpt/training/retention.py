"""Which of a run's checkpoints are kept."""

import math
from pathlib import Path

from flashgpt.atomic import remove_atomically
from flashgpt.checkpoint import saved_steps
from flashgpt.metrics import best_step, validation_losses
from flashgpt.training.loop import StepRecord


class Retention:
    """Keeps the latest few and the best. Finite weights can still be ruined, so a new checkpoint is on trial until
    they have given a loss: if it is finite, older checkpoints make way, and if not, the new one is removed.
    """

    def __init__(self, run: Path, keep: int) -> None:
        self.run, self.keep, self.val_losses = run, keep, validation_losses(run)
        self.on_trial: set[int] = set()

    def review(self, record: StepRecord) -> None:
        self._judge(record.step - 1, record.loss)  # a step's loss comes before its update
        if record.val_loss is not None:
            if math.isfinite(record.val_loss):
                self.val_losses[record.step] = record.val_loss
            self._judge(record.step, record.val_loss)

    def _judge(self, step: int, loss: float) -> None:
        if step not in self.on_trial:
            return
        self.on_trial.remove(step)
        saved = saved_steps(self.run)
        if not math.isfinite(loss):
            remove_atomically(saved[step])
            return
        best = best_step(saved, self.val_losses)
        for old in sorted(earlier for earlier in saved if earlier <= step)[: -self.keep]:
            if old != best:
                remove_atomically(saved[old])
