"""The training loop, as a stream of one record a step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor

from flashgpt.training.optimizer import learning_rate
from flashgpt.training.trainer import Trainer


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


def run_steps(
    trainer: Trainer,
    peak_flops: float | None = None,
    save: Callable[[StepRecord], None] = lambda _: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Iterator[StepRecord]:
    """Trains to the end. Steps are queued `train.log_every` at a time, and only then read back from the device.

    Speed counts batches, steps and whatever the caller does with the records, but not saving or validation.
    """
    loop, hardware, world = trainer.config.train, trainer.hardware, trainer.world
    flops_per_token = trainer.model.flops_per_token(trainer.config.context)
    first = trainer.steps_done + 1
    queued: list[tuple[int, float, Tensor]] = []
    hardware.reset_peak_memory()
    start = hardware.clock()
    for step in range(first, loop.last_step + 1):
        lr = learning_rate(step, loop.steps, trainer.config.optimizer)
        queued.append((step, lr, trainer.step(trainer.batch(step), lr)))

        stopping = should_stop()
        validating = step % loop.eval_every == 0 or step == loop.last_step
        saving = step % (loop.checkpoint_every or loop.eval_every) == 0 or step == loop.last_step or stopping
        if not (validating or saving or step == first or step % loop.log_every == 0):
            continue

        results = (world.sum(torch.stack([result for _, _, result in queued])) / world.size).tolist()
        seconds, start = (now := hardware.clock()) - start, now
        speed = None if step == first else len(queued) * trainer.tokens_per_step / seconds
        mfu = speed * flops_per_token / (peak_flops * world.size) if speed and peak_flops else None
        *earlier, latest = (
            StepRecord(done, loss, lr, norm, speed, mfu, hardware.peak_memory())
            for (done, lr, _), (loss, norm) in zip(queued, results, strict=True)
        )
        queued.clear()
        yield from earlier

        paused = hardware.clock()
        if saving and math.isfinite(latest.loss):
            save(latest)  # first, so that a failure in validation loses nothing
        if validating:
            latest = replace(latest, val_loss=trainer.validation_loss())
        start += hardware.clock() - paused
        yield latest
        if stopping:
            return
