"""The training loop, as a stream of one record a step."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from torch import Tensor

from flashgpt.hardware import Mark, seconds_between
from flashgpt.training.optimizer import learning_rate
from flashgpt.training.trainer import Trainer

STEPS_AHEAD = 2  # queued on a GPU while a record is handled, so that neither batching nor logging leaves it idle


@dataclass(frozen=True)
class StepRecord:
    """One line of metrics.jsonl."""

    step: int
    loss: float
    lr: float
    grad_norm: float  # before clipping
    tokens_per_second: float | None  # None for a launch's first step, which compiles the kernels
    mfu: float | None
    peak_memory_bytes: int
    val_loss: float | None = None

    def figures(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}


class QueuedStep(NamedTuple):
    step: int
    lr: float
    results: Tensor  # the loss and the gradient norm, which are in the CPU's memory by `end`
    start: Mark
    end: Mark


def run_steps(
    trainer: Trainer,
    peak_flops: float | None = None,
    save: Callable[[StepRecord], None] = lambda _: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Iterator[StepRecord]:
    """Trains to the end. A GPU runs dry only after the first step, and to save or validate.

    Speed counts batches, steps and whatever the caller does with the records, but not saving or validation.
    """
    loop, hardware, world = trainer.config.train, trainer.hardware, trainer.world
    flops_per_token = trainer.model.flops_per_token(trainer.config.context)
    first = trainer.steps_done + 1
    queued: deque[QueuedStep] = deque()
    durations: deque[float] = deque(maxlen=loop.log_every)

    def read(done: QueuedStep) -> StepRecord:
        seconds = seconds_between(done.start, done.end)
        if done.step > first:
            durations.append(seconds)
        speed = len(durations) * trainer.tokens_per_step / sum(durations) if durations else None
        mfu = speed * flops_per_token / (peak_flops * world.size) if speed and peak_flops else None
        loss, norm = done.results.tolist()
        return StepRecord(done.step, loss, done.lr, norm, speed, mfu, hardware.peak_memory())

    hardware.reset_peak_memory()
    start = hardware.mark()
    for step in range(first, loop.last_step + 1):
        lr = learning_rate(step, loop.steps, trainer.config.optimizer)
        results = trainer.step(trainer.batch(step), lr)
        results = (world.sum(results) / world.size).to("cpu", non_blocking=True)
        end = hardware.mark()
        queued.append(QueuedStep(step, lr, results, start, end))
        start = end

        stopping = should_stop()
        validating = step % loop.eval_every == 0 or step == loop.last_step
        saving = step % (loop.checkpoint_every or loop.eval_every) == 0 or step == loop.last_step or stopping
        if hardware.is_gpu and not (validating or saving or step == first):
            if len(queued) > STEPS_AHEAD:
                yield read(queued.popleft())
            continue

        while len(queued) > 1:
            yield read(queued.popleft())
        latest = read(queued.pop())
        if saving and math.isfinite(latest.loss):
            save(latest)  # first, so that a failure in validation loses nothing
        if validating:
            latest = replace(latest, val_loss=trainer.validation_loss())
        start = hardware.mark()
        yield latest
        if stopping:
            return
